# @package _global_
defaults:
  - /nft/quickstart
  - _self_

about:
  purpose: By a judge of pixels, the model of sft/world_quickstart learns to move its shapes to the right.
  hardware: 2 CPU cores, or any one GPU
  next_steps:
    - "Make a video: cosmos-ray serve --checkpoint-path RUN"

data:
  reader: ${recipes:}/data/shapes.py:motions
  num_frames: 9
  fps: 8

rollout:
  num_steps: 6

rl:
  reward: ${recipes:}/data/shapes.py:travel
  max_steps: 150
  batch_per_replica: 32
  group_size: 16
  validation:
    every_steps: 50
