# @package _global_
about:
  purpose: By its own random steps, the model of sft/world_quickstart learns to draw large, centred shapes.
  hardware: 2 CPU cores, or any one GPU
  next_steps:
    - "Use your own reward:  cosmos-ray train flow_grpo/quickstart rl.reward=my.py:score job.name=mine"

algorithm: flow_grpo

model:
  path: outputs/sft_world_quickstart

data:
  path: ${recipes:}/data/shapes
  reader: ${recipes:}/data/shapes.py:prompts
  width: 48
  height: 48

trainer:
  compile: false

rollout:
  num_steps: 4

rl:
  reward: ${recipes:}/data/shapes.py:likeness
  max_steps: 80
  batch_per_replica: 48
  mini_batch_per_replica: 24
  group_size: 12
  noise_level: 1
  policy_clip: 0.01  # wider than usual, as a sample has few values
  optimizer:
    lr: 1.5e-3
    schedule: linear
  validation:
    enabled: true
    before_training: true
    every_steps: 40
    sampling:
      n_generation: 24
      num_steps: 8
