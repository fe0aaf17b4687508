path: openai/gsm8k
subset: main
prompt_column: question
system_prompt: >-
  Solve the problem step by step. End with a line of the form "#### NUMBER" that gives only the
  final answer.
workers: 1
