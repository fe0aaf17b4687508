# @package _global_
about:
  purpose: From scratch, a tiny Cosmos3 learns to draw and move coloured shapes. It downloads nothing.
  hardware: 2 CPU cores, or any one GPU
  next_steps:
    - "Make a video:     cosmos-ray serve --checkpoint-path RUN"
    - "Follow a reward:  cosmos-ray train nft/quickstart model.path=RUN"
    - "Learn from pairs: cosmos-ray train dpo/world_quickstart model.path=RUN"

algorithm: flow_sft

model:
  path: ${recipes:}/models/shapes
  from_scratch: true

data:
  path: ${recipes:}/data/shapes
  reader: ${recipes:}/data/shapes.py:clips
  width: 48
  height: 48

trainer:
  compile: false
  threads: 1  # the loader takes the other core

rollout:
  num_steps: 12
  guidance: 2

rl:
  max_steps: 1000
  save_every: 500
  batch_per_replica: 24
  ema:
    enabled: true
  optimizer:
    lr: 3.0e-3
    betas: [0.9, 0.95]
    warmup_steps: 30
    schedule: linear
  validation:
    enabled: true
    before_training: true
    every_steps: 500
    shown: 16
