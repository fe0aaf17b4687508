# @package _global_
about:
  purpose: Joint PPO of GR00T-N1.7's action head on LIBERO-Spatial, with Cosmos-Framework's settings.
  hardware: one 80 GB GPU, and 8 CPU cores
  next_steps:
    - "Score it: cosmos-ray eval --suite libero_spatial --starts 0-9 --checkpoint-path RUN -o RUN_eval"
    - "Serve it: cosmos-ray serve --checkpoint-path RUN"

algorithm: joint_ppo

model:
  path: nvidia/GR00T-N1.7-LIBERO/libero_spatial

policy:
  action_steps: 16
  num_steps: 4

simulator:
  name: libero_spatial
  workers: 4
  max_steps: 256

data:
  starts: 10-49

trainer:
  micro_batch_size: 16

rl:
  max_steps: 800
  save_every: 100
  episodes_per_iteration: 4  # of up to 16 decisions
  minibatch_size: 64
  noise_level: 0.5
  bootstrap_truncated: false
  value_lr: 1.0e-4
  optimizer:
    lr: 5.0e-6
    betas: [0.9, 0.95]
    freeze_keys: [^backbone.]
  validation:
    enabled: true
    before_training: true
    every_steps: 100
    starts: 0-9
