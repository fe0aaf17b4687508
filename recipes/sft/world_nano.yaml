# @package _global_
about:
  purpose: Cosmos3-Nano's generator on your captioned clips, with Cosmos-Framework's settings.
  hardware: eight 80 GB GPUs

algorithm: flow_sft

model:
  path: nvidia/Cosmos3-Nano

data:
  path: data/clips
  resolution: 256
  workers: 8

trainer:
  workers: 8
  activation_checkpointing: true
  micro_batch_tokens: 45056

rl:
  max_steps: 500
  save_every: 100
  batch_per_replica: 160  # about two full packs for each rank
  ema:
    enabled: true
  optimizer:
    lr: 1.0e-4
    betas: [0.9, 0.95]
    eps: 1.0e-6
    grad_clip_norm: 0.1
    warmup_steps: 50
    warmup_start_ratio: 0
    schedule: cosine
    cycle_steps: 1000
  validation:
    enabled: true
    every_steps: 100
    max_samples: 64
