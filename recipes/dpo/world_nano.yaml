# @package _global_
about:
  purpose: Cosmos3-Nano's generator on your pairs of pictures or videos, with Cosmos-Framework's settings.
  hardware: eight 80 GB GPUs

algorithm: flow_dpo

model:
  path: nvidia/Cosmos3-Nano

data:
  path: data/pairs
  resolution: 256
  workers: 8

trainer:
  workers: 8
  activation_checkpointing: true

rl:
  max_steps: 1000
  save_every: 250
  beta: 5000
  optimizer:
    lr: 1.0e-6
    betas: [0.9, 0.99]
  validation:
    enabled: true
    every_steps: 100
    max_samples: 128
