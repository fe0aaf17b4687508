# @package _global_
about:
  purpose: Joint PPO of pi0.5's action expert on LIBERO-Spatial, with Cosmos-Framework's settings.
  hardware: one 80 GB GPU, and 8 CPU cores
  notes:
    - Cosmos-Framework trains and validates on the same 50 starts. Here ten are held out.
  next_steps:
    - "Score it: cosmos-ray eval --suite libero_spatial --starts 0-9 --checkpoint-path RUN -o RUN_eval"
    - "Serve it: cosmos-ray serve --checkpoint-path RUN"

algorithm: joint_ppo

model:
  path: RLinf/RLinf-Pi05-LIBERO-SFT

policy:
  action_chunk_size: 10
  action_steps: 5
  num_steps: 3

simulator:
  name: libero_spatial
  workers: 4
  max_steps: 240

data:
  starts: 10-49

rl:
  max_steps: 12000
  save_every: 100
  episodes_per_iteration: 8  # of up to 48 decisions
  minibatch_size: 384
  noise_level: 0.5
  dual_clip: null
  mean_by_episode: true
  bootstrap_truncated: false
  value_lr: 1.0e-4
  optimizer:
    lr: 5.0e-6
    betas: [0.9, 0.95]
    freeze_keys: [^model.vlm.]
  validation:
    enabled: true
    before_training: true
    every_steps: 200
    starts: 0-9
