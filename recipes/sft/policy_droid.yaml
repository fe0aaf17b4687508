# @package _global_
about:
  purpose: Cosmos3-Nano becomes a policy for DROID, with Cosmos-Framework's settings.
  hardware: sixty-four 80 GB GPUs
  next_steps:
    - "Serve it: cosmos-ray serve --checkpoint-path RUN"

algorithm: flow_sft

model:
  path: nvidia/Cosmos3-Nano
  reinit: [action_proj_in, action_proj_out, action_modality_embed]

data:
  path: data/droid  # a LeRobot data set
  workers: 64
  robot:
    preset: droid
    format_prompt_as_json: true

trainer:
  workers: 64
  activation_checkpointing: true
  micro_batch_tokens: 45056

rl:
  max_steps: 10000
  save_every: 500
  batch_per_replica: 8192
  loss_weights:
    vision: 10
    action: 10
  ema:
    enabled: true
  optimizer:
    lr: 8.0e-5  # its 2.0e-4, of which its scheduler takes 0.4
    lr_multipliers: {action_proj_in: 5, action_proj_out: 5, action_modality_embed: 5}
    betas: [0.9, 0.99]
    eps: 1.0e-8
    weight_decay: 0.05
    grad_clip_norm: 1.0
    schedule: linear
    cycle_steps: 100000
  validation:
    enabled: true
    every_steps: 500
    max_samples: 64
