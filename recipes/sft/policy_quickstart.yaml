# @package _global_
about:
  purpose: From scratch, a small policy copies a few demonstrations of pushing a puck. It downloads nothing.
  hardware: 2 CPU cores
  next_steps:
    - "See how often it succeeds: cosmos-ray eval --suite push --checkpoint-path RUN -o RUN_eval"
    - "Improve it by practice:    cosmos-ray train ppo/policy_quickstart model.path=RUN"

algorithm: policy_sft

model:
  path: ${recipes:}/models/small_policy
  family: small
  from_scratch: true

data:
  path: ${recipes:}/data/push
  robot:
    action_chunk_size: 4
    num_steps: 4

trainer:
  threads: 1  # the loader takes the other core
  micro_batch_size: 1024

rl:
  max_steps: 300
  save_every: 0
  batch_per_replica: 64
  optimizer:
    lr: 2.0e-3
    warmup_steps: 20
    schedule: linear
