# @package _global_
defaults:
  - /model: smollm2-135m
  - /data: sums
  - _self_

about:
  purpose: Teach SmolLM2-135M-Instruct to add two numbers below 50 and then stop.
  hardware: 2 CPU cores, or any one GPU
  next_steps:
    - "Read what it wrote:  RUN/samples.jsonl"
    - "Chat with it:        cosmos-ray serve --checkpoint-path RUN"
    - "Train it for longer: cosmos-ray train grpo/quickstart rl.max_steps=60"
    - "Try a variant:       cosmos-ray train grpo/quickstart variant=dr_grpo job.name=dr_grpo"
    - "Use your own task:   cosmos-ray train grpo/quickstart data.path=rows.jsonl rl.reward=my.py:score job.name=mine"
    - "See the recipes:     cosmos-ray recipes"

algorithm: grpo

rollout:
  max_tokens: 12

rl:
  max_steps: 30
  save_every: 15
  group_size: 8
  batch_per_replica: 32
  reward: last_number
  optimizer:
    lr: 1.0e-5
  validation:
    enabled: true
    before_training: true
    every_steps: 15
