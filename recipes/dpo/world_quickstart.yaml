# @package _global_
about:
  purpose: From pairs of pictures, the model of sft/world_quickstart learns to prefer large shapes.
  hardware: 2 CPU cores, or any one GPU

algorithm: flow_dpo

model:
  path: outputs/sft_world_quickstart

data:
  path: ${recipes:}/data/shapes
  reader: ${recipes:}/data/shapes.py:pairs
  width: 48
  height: 48

trainer:
  compile: false

rollout:
  num_steps: 12
  guidance: 2

rl:
  max_steps: 100
  batch_per_replica: 16
  beta: 20
  sft_coef: 1
  optimizer:
    lr: 1.0e-4
  validation:
    enabled: true
    before_training: true
    every_steps: 50
    shown: 16
