# @package _global_
# GSPO: one ratio for each completion, clipped tightly, over four minibatches.
rl:
  importance_sampling_level: sequence
  epsilon_low: 3.0e-4
  epsilon_high: 4.0e-4
  lower_bound_ratio: 0
  loss_type: seq-mean-token-mean
  mini_batch_per_replica: ${quotient:${rl.batch_per_replica},4}
