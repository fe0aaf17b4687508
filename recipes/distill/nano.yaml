# @package _global_
about:
  purpose: The result of sft/transfer_nano is distilled to four steps and any length, in the three stages of Sim-Auto.
  hardware: eight 80 GB GPUs

model:
  path: outputs/sft_transfer_nano

data:
  path: data/drives
  controls: wsm
  resolution: 480
  num_frames: 61
  fps: 30
  workers: 8

trainer:
  workers: 8
  activation_checkpointing: true

rl:
  max_steps: 4000
  save_every: 250
  batch_per_replica: 64
  validation:
    enabled: true
    every_steps: 250
    max_samples: 16
    shown: 4

stages:
  causal:
    algorithm: teacher_forcing
    rl:
      chunk_size: 3
      optimizer: {lr: 1.0e-5}
  consistent:
    algorithm: dcm
    rl:
      optimizer: {lr: 2.0e-6, betas: [0, 0.999]}
  matched:
    algorithm: dmd
    teacher:
      path: ${start:}
    rollout:
      offload: text
    critic:
      optimizer: {lr: 2.0e-7, betas: [0, 0.999]}
    rl:
      max_steps: 667  # each is six of Cosmos-Framework's 4,000 iterations
      optimizer: {lr: 1.0e-6, betas: [0, 0.999]}
