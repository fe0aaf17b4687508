# @package _global_
about:
  purpose: From scratch, a small policy with two cameras copies recorded demonstrations of a LIBERO task.
  hardware: 2 CPU cores, or any one GPU
  notes:
    - "If you have no data yet: cosmos-ray record --suite libero_spatial --tasks 0 --starts 25-49 --scripted --image-height 64 -o data/libero_bowl"
  next_steps:
    - "Try it on new starts:   cosmos-ray eval --suite libero_spatial --tasks 0 --starts 0-24 --checkpoint-path RUN -o RUN_eval"
    - "Serve it:               cosmos-ray serve --checkpoint-path RUN"
    - "Improve it by practice: cosmos-ray train ppo/libero_small model.path=RUN"

algorithm: policy_sft

model:
  path: ${recipes:}/models/small_policy
  family: small
  from_scratch: true

data:
  path: data/libero_bowl
  robot:
    action_chunk_size: 8
    num_steps: 4

trainer:
  threads: 1  # the loader takes the other core
  micro_batch_size: 1024
  param_dtype: float32

rl:
  max_steps: 2000
  save_every: 500
  batch_per_replica: 64
  optimizer:
    lr: 2.0e-3
    warmup_steps: 50
    schedule: linear
