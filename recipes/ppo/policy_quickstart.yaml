# @package _global_
about:
  purpose: The policy of sft/policy_quickstart learns by PPO to push the puck home from new starts.
  hardware: 2 CPU cores
  next_steps:
    - "Film it:  cosmos-ray eval --suite push --checkpoint-path RUN -o RUN_eval"
    - "Serve it: cosmos-ray serve --checkpoint-path RUN"

algorithm: joint_ppo

model:
  path: outputs/sft_policy_quickstart

simulator:
  name: push
  workers: 1
  lanes: 128

data:
  starts: 1000-20999

trainer:
  threads: 1
  micro_batch_size: 1024

rl:
  max_steps: 60
  save_every: 0
  episodes_per_iteration: 256
  minibatch_size: 512
  ppo_epochs: 3
  critic_warmup_iterations: 3
  gamma: 0.95
  value_lr: 1.0e-3
  optimizer:
    lr: 5.0e-5
  validation:
    enabled: true
    before_training: true
    every_steps: 10
    starts: 0-499
    shown: 4
