# "What is A + B?" for A and B below 50. No validation pair is trained on, in either order.
path: ${recipes:}/data/sums
subset: null
prompt_column: prompt
system_prompt: null
