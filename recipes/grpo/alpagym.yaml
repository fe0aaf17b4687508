# @package _global_
about:
  purpose: GRPO over AlpaSim's driving episodes, for a policy of your own class, with AlpaGym's settings.
  hardware: a running AlpaSim runtime, and the GPUs that your policy needs
  notes:
    - Set model.path, model.family, simulator.args.runtime and simulator.args.scenes (docs/simulators.md).

algorithm: episode_grpo

model:
  path: checkpoints/driver

simulator:
  name: alpagym
  workers: 6
  timeout_s: 900

data:
  starts: 10-1009  # seeds; data.tasks numbers the scenes

trainer:
  micro_batch_size: 1

rl:
  max_steps: 50
  save_every: 10
  group_size: 6
  episodes_per_iteration: 6
  minibatch_size: 22
  noise_level: 0.2
  dual_clip: null
  optimizer:
    lr: 1.0e-4
    weight_decay: 0.01
    warmup_steps: 1
