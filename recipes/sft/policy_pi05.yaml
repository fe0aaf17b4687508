# @package _global_
about:
  purpose: pi0.5's action expert learns a robot's demonstrations. The settings are a starting point, and untuned.
  hardware: one 80 GB GPU
  next_steps:
    - "Serve it: cosmos-ray serve --checkpoint-path RUN"

algorithm: policy_sft

model:
  path: lerobot/pi05_base

data:
  path: data/episodes  # a LeRobot data set
  workers: 8

rl:
  max_steps: 20000
  save_every: 1000
  batch_per_replica: 32
  optimizer:
    lr: 2.5e-5
    betas: [0.9, 0.95]
    warmup_steps: 1000
    schedule: cosine
    min_lr_ratio: 0.1
    freeze_keys: [^model.vlm.]
  validation:
    enabled: true
    every_steps: 1000
