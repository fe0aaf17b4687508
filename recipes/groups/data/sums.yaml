# "What is A + B?" for A and B below 50. No validation pair is trained on, in either order.
path: ${recipes:}/data/sums
subset: null
prompt_column: prompt
system_prompt: null
workers: 0  # a loader would take longer to start than these rows take to read
