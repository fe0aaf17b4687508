# @package _global_
about:
  purpose: Cosmos3-Nano becomes a policy for LIBERO, with Cosmos-Framework's settings.
  hardware: sixteen 80 GB GPUs
  next_steps:
    - "Serve it: cosmos-ray serve --checkpoint-path RUN"

algorithm: flow_sft

model:
  path: nvidia/Cosmos3-Nano
  reinit: [action_proj_in, action_proj_out, action_modality_embed]

data:
  path: data/libero_10  # a LeRobot data set
  workers: 16
  robot:
    preset: libero

trainer:
  workers: 16
  activation_checkpointing: true
  micro_batch_tokens: 74000

rl:
  max_steps: 2000
  save_every: 500
  batch_per_replica: 2048
  loss_weights:
    vision: 10
    action: 10
  ema:
    enabled: true
  optimizer:
    lr: 5.0e-5
    lr_multipliers: {action_proj_in: 5, action_proj_out: 5, action_modality_embed: 5}
    betas: [0.9, 0.99]
    eps: 1.0e-8
    weight_decay: 0.05
    grad_clip_norm: 1.0
    warmup_steps: 500
    warmup_start_ratio: 1.0e-6
    schedule: linear
    cycle_steps: 16000
  validation:
    enabled: true
    every_steps: 500
    max_samples: 64
