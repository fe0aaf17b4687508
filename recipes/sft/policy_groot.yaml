# @package _global_
defaults:
  - /sft/policy_pi05
  - _self_

about:
  purpose: GR00T-N1.7's action head learns a robot's demonstrations. The settings are a starting point, and untuned.
  hardware: one 80 GB GPU

model:
  path: nvidia/GR00T-N1.7-3B

rl:
  optimizer:
    lr: 1.0e-4
    freeze_keys: [^backbone.]
