# @package _global_
defaults:
  - /sft/world_nano
  - _self_

about:
  purpose: Cosmos3-Edge's generator on your captioned clips.
  hardware: one 80 GB GPU

model:
  path: nvidia/Cosmos3-Edge

data:
  workers: 4

trainer:
  workers: 1
  activation_checkpointing: false
  micro_batch_tokens: 18432

rl:
  batch_per_replica: 16
