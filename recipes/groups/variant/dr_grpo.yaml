# @package _global_
# Dr. GRPO: neither a group's spread nor a completion's length rescales the gradient.
rl:
  unbiased_advantage: true
  loss_type: seq-mean-token-sum-fixed
  optimizer:
    eps: 1.0e-8
