# @package _global_
defaults:
  - /model: smollm2-135m
  - _self_

about:
  purpose: Teach SmolLM2-135M-Instruct to turn an order into JSON.
  hardware: 2 CPU cores, or any one GPU
  next_steps:
    - "Chat with it:        cosmos-ray serve --checkpoint-path RUN"
    - "Use your own chats:  cosmos-ray train sft/quickstart data.path=chats.jsonl job.name=mine"
    - "Train an adapter:    cosmos-ray train sft/quickstart rl.adapters.rank=16 rl.optimizer.lr=1e-3 job.name=lora"
    - "Go on with DPO:      cosmos-ray train dpo/quickstart model.path=RUN job.name=after_sft"

algorithm: sft

data:
  # Made from four sentence patterns. No validation order is trained on.
  path: ${recipes:}/data/orders

rl:
  max_steps: 16
  batch_per_replica: 8
  optimizer:
    lr: 1.0e-4
    warmup_steps: 3
    schedule: cosine
  validation:
    enabled: true
    before_training: true
    every_steps: 8
