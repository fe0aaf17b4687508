# @package _global_
about:
  purpose: From scratch, a tiny Cosmos3 learns to paint moving shapes where edges or masks put them. It downloads nothing.
  hardware: 2 CPU cores, or any one GPU
  next_steps:
    - "Repaint a held-out clip: cosmos-ray generate -i ${recipes:}/data/outline/sample.json -o outputs/repainted --checkpoint-path RUN"

algorithm: flow_sft

model:
  path: ${recipes:}/models/shapes
  from_scratch: true

data:
  path: ${recipes:}/data/shapes
  reader: ${recipes:}/data/shapes.py:masked
  width: 48
  height: 48
  controls:  # a row gets either, or both
    - {name: edge, chance: 0.4}
    - {name: seg, chance: 0.4}

trainer:
  compile: false
  threads: 1  # the loader takes the other core

rollout:
  num_steps: 12
  guidance: 2

rl:
  max_steps: 1000
  save_every: 500
  batch_per_replica: 8
  ema:
    enabled: true
  optimizer:
    lr: 2.0e-3
    betas: [0.9, 0.95]
    warmup_steps: 30
    schedule: linear
  validation:
    enabled: true
    before_training: true
    every_steps: 500
    shown: 16
