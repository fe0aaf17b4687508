# @package _global_
about:
  purpose: By LoRA, Cosmos3-Nano's pictures for your prompts climb PickScore, a model of people's preferences.
  hardware: one 80 GB GPU

algorithm: nft

model:
  path: nvidia/Cosmos3-Nano

data:
  path: data/prompts.txt
  width: 720
  height: 720
  resolution: 480  # for its shift of 5

trainer:
  activation_checkpointing: true

rollout:
  num_steps: 20
  guidance: 1
  batch_tokens: 8192

reward:
  gpu: true

rl:
  reward:
    function: model
    name: pickscore
    args:
      path: yuvalkirstain/PickScore_v1
  max_steps: 400
  batch_per_replica: 32
  group_size: 8
  r_map: sigmoid
  r_tau: 0.3
  kl_beta: 0
  adapters:
    rank: 32
    alpha: 64
  optimizer:
    lr: 3.0e-4
    warmup_steps: 50
  validation:
    enabled: true
    before_training: true
    every_steps: 50
    max_samples: 64
