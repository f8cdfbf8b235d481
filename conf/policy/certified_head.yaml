# An FP8 output head that scores again every row that could win, so that no greedy token changes.
head: certified_fp8
