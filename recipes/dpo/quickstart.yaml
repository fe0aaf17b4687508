# @package _global_
defaults:
  - /model: smollm2-135m
  - _self_

about:
  purpose: Teach SmolLM2-135M-Instruct to prefer an order's true JSON to one with a wrong detail.
  hardware: 2 CPU cores, or any one GPU
  next_steps:
    - "Chat with it:        cosmos-ray serve --checkpoint-path RUN"
    - "Use your own pairs:  cosmos-ray train dpo/quickstart data.path=pairs.jsonl data.chosen_column=chosen job.name=mine"

algorithm: dpo

data:
  path: ${recipes:}/data/orders
  chosen_column: completion

rl:
  max_steps: 16
  batch_per_replica: 8
  beta: 0.1
  optimizer:
    lr: 2.0e-5
    warmup_steps: 3
  validation:
    enabled: true
    before_training: true
    every_steps: 8
