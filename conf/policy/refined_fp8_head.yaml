# An FP8 output head whose 128 best rows are scored again in bf16.
head: refined_fp8
