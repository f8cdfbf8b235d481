name: qwen2_5_coder_1_5b
path: Qwen/Qwen2.5-Coder-1.5B-Instruct
