# @package _global_
about:
  purpose: The policy of sft/libero_small improves by PPO on its LIBERO task.
  hardware: 16 CPU cores, and a GPU to render with
  next_steps:
    - "Film it:  cosmos-ray eval --suite libero_spatial --tasks 0 --starts 0-24 --checkpoint-path RUN -o RUN_eval"
    - "Serve it: cosmos-ray serve --checkpoint-path RUN"

algorithm: joint_ppo

cluster:
  device: cpu  # the policy is too small to gain from a GPU

model:
  path: outputs/sft_libero_small

simulator:
  name: libero_spatial
  workers: 15

data:
  tasks: 0
  starts: 25-49

rollout:
  batch_size: 1

trainer:
  micro_batch_size: 1024

rl:
  max_steps: 30
  save_every: 5
  episodes_per_iteration: 75
  minibatch_size: 256
  ppo_epochs: 4
  critic_warmup_iterations: 1
  gamma: 0.97
  bootstrap_truncated: false
  value_lr: 1.0e-3
  optimizer:
    lr: 5.0e-5
  validation:
    enabled: true
    before_training: true
    every_steps: 10
    starts: 0-24
    shown: 2
