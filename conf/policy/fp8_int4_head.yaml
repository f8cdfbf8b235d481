# fp8_int4 on the output head alone.
head: fp8_int4
