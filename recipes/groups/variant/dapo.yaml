# @package _global_
# DAPO: a higher upper clip, tied groups replaced, and no loss on cut-off completions.
rl:
  epsilon_high: 0.28
  lower_bound_ratio: 10.0
  loss_type: token-mean
  min_informative_groups_frac: 1.0
  mask_truncated_completions: true
