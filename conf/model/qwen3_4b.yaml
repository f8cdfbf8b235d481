name: qwen3_4b
path: Qwen/Qwen3-4B
