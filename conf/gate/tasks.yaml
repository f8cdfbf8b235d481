# @package _global_
gate:
  name: tasks

# An answer must reach its end to be scored.
prompts:
  max_new_tokens: 256
