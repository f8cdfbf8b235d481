# An FP8 output head whose input is quantized too.
head: w8a8_fp8
