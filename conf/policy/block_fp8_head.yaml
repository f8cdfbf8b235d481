# block_fp8 on the output head alone.
head: block_fp8
