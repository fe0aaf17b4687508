# @package _global_
defaults:
  - /sft/world_nano
  - _self_

about:
  purpose: By LoRA, Cosmos3-Super's generator on your captioned clips, with Cosmos-Framework's settings.
  hardware: eight 80 GB GPUs

model:
  path: nvidia/Cosmos3-Super

trainer:
  micro_batch_tokens: 22528

rl:
  batch_per_replica: 80
  ema:
    enabled: false
  adapters:
    rank: 16
    alpha: 32
  optimizer:
    lr: 5.0e-4
