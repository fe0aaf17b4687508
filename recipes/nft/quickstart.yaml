# @package _global_
about:
  purpose: By a judge of pixels, the model of sft/world_quickstart learns to draw large, clean, centred shapes.
  hardware: 2 CPU cores, or any one GPU
  next_steps:
    - "Make a picture:       cosmos-ray serve --checkpoint-path RUN"
    - "Use your own reward:  cosmos-ray train nft/quickstart rl.reward=my.py:score job.name=mine"

algorithm: nft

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
  num_steps: 8
  guidance: 1

rl:
  reward: ${recipes:}/data/shapes.py:likeness
  max_steps: 80
  batch_per_replica: 48
  group_size: 8
  epochs: 2
  r_map: sigmoid
  kl_beta: 0
  old:
    update_every: 2
  optimizer:
    lr: 3.0e-4
    schedule: linear
  validation:
    enabled: true
    before_training: true
    every_steps: 40
    sampling:
      n_generation: 24
