# @package _global_
defaults:
  - /model: smollm2-135m
  - /data: sums
  - _self_

about:
  purpose: Teach SmolLM2-135M-Instruct to add two numbers and then stop, with a critic.
  hardware: 2 CPU cores, or any one GPU
  next_steps:
    - "Read what it wrote:  RUN/samples.jsonl"
    - "Chat with it:        cosmos-ray serve --checkpoint-path RUN"
    - "Use your own task:   cosmos-ray train ppo/quickstart data.path=rows.jsonl rl.reward=my.py:score job.name=mine"

algorithm: ppo

rollout:
  max_tokens: 12

critic:
  optimizer:
    lr: 2.0e-5

rl:
  max_steps: 10
  prompts_per_iteration: 32
  ppo_epochs: 1
  reward: last_number
  optimizer:
    lr: 2.0e-5
  validation:
    enabled: true
    before_training: true
    every_steps: 5
