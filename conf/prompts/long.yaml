# 48 generated logbooks, up to the model's context or 32,768 tokens, each with a task that rests on an early part.
name: long
max_new_tokens: 96
generated: 48
max_context: 32768
