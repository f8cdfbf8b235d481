name: granite3_1_1b_a400m
path: ibm-granite/granite-3.1-1b-a400m-instruct
