# Only its experts are NVFP4, and they stay as stored unless a policy names them.
name: gemma4_26b_a4b_nvfp4
path: nvidia/Gemma-4-26B-A4B-NVFP4
