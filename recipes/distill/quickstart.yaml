# @package _global_
about:
  purpose: A tiny Cosmos3 learns to slide shapes, and is distilled to four steps and any length. It downloads nothing.
  hardware: any one GPU
  next_steps:
    - "Make a video of any length: cosmos-ray serve --checkpoint-path RUN"

model:
  path: ${recipes:}/models/sliding
  from_scratch: true

data:
  path: ${recipes:}/data/shapes
  reader: ${recipes:}/data/sliding_shapes.py:clips
  width: 48
  height: 48
  num_frames: 17
  workers: 4

trainer:
  compile: false
  param_dtype: float32  # a model this small waits for Python, not for the card
  micro_batch_tokens: 32768

rl:
  reward: ${recipes:}/data/sliding_shapes.py:fidelity
  save_every: 500
  optimizer:
    betas: [0.9, 0.95]
    schedule: linear
    warmup_steps: 10
  validation:
    enabled: true
    every_steps: 0
    shown: 16

stages:
  teacher:
    algorithm: flow_sft
    rollout: {num_steps: 24, guidance: 2}
    rl:
      max_steps: 2000
      batch_per_replica: 64
      clean_frames: [1]
      optimizer: {lr: 1.5e-3, warmup_steps: 50}
  causal:
    algorithm: teacher_forcing
    rollout: {num_steps: 24, guidance: 2}
    rl:
      max_steps: 500
      batch_per_replica: 48
      chunk_size: 2
      optimizer: {lr: 1.0e-3}
  consistent:
    algorithm: dcm
    rl:
      max_steps: 100
      teacher_guidance: 2
      optimizer: {lr: 5.0e-5, betas: [0, 0.99]}
  matched:
    algorithm: dmd
    teacher:
      path: ${stage:teacher}
    critic:
      optimizer: {lr: 3.0e-4, betas: [0, 0.95]}
    rl:
      max_steps: 100
      teacher_guidance: 3
      noise: {shift: 6}
      reuse_samples: true
      random_exit: true
      optimizer: {lr: 2.0e-5, betas: [0, 0.95]}
