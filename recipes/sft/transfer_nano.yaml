# @package _global_
about:
  purpose: Cosmos3-Nano learns to follow maps of driving scenes, in the four phases of Transfer-Auto, for one camera.
  hardware: eight 80 GB GPUs

algorithm: flow_sft

model:
  path: nvidia/Cosmos3-Nano

data:
  path: data/drives
  controls: wsm
  resolution: [480, 720]
  num_frames: 397
  fps: 30
  workers: 8

trainer:
  workers: 8
  activation_checkpointing: true
  parallel:
    cp: 8  # 397 frames at 720 and their map are 184,000 tokens

rl:
  save_every: 500
  batch_per_replica: 8
  clean_frames: [0.5, 0.5]
  ema:
    enabled: true
  optimizer:
    betas: [0.9, 0.99]
    weight_decay: 0.05
    warmup_steps: 1000
    schedule: linear
  validation:
    enabled: true
    every_steps: 500
    max_samples: 16

# Cosmos-Framework's last three phases share one decay, from 4e-5 to 1e-5 over 50,000 steps.
stages:
  adapt:
    rl:
      max_steps: 70000
      optimizer: {lr: 8.0e-5, warmup_steps: 2000, min_lr_ratio: 0.125}
  short:
    data: {num_frames: 61}
    rl:
      max_steps: 10000
      optimizer: {lr: 4.0e-5, warmup_start_ratio: 0.25, min_lr_ratio: 0.85}
  long:
    rl:
      max_steps: 12000
      optimizer: {lr: 3.4e-5, warmup_steps: 100, min_lr_ratio: 0.8}
  longer:
    rl:
      max_steps: 28000
      optimizer: {lr: 2.7e-5, warmup_steps: 100, min_lr_ratio: 0.37}
