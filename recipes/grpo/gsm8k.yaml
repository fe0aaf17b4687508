# @package _global_
defaults:
  - /model: qwen2.5-3b
  - /data: gsm8k
  - _self_

about:
  purpose: GRPO on grade-school maths for Qwen2.5-3B-Instruct, with Cosmos-Framework's settings.
  hardware: one 80 GB GPU, or several with trainer.workers=N

algorithm: grpo

trainer:
  activation_checkpointing: true

rollout:
  temperature: 0.9
  max_tokens: 512
  max_model_len: 1024

rl:
  max_steps: 300
  group_size: 16
  batch_per_replica: 128
  min_filter_prefix_tokens: 1
  reward: gsm8k
  optimizer:
    lr: 1.0e-6
    eps: 1.0e-6
    weight_decay: 0.01
    warmup_steps: 20
    grad_clip_norm: 1.0
  validation:
    enabled: true
    every_steps: 50
