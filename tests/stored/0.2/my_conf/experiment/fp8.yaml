# @package _global_
# my_conf/experiment/fp8.yaml; the line above must come first
defaults:
  - override /policy: mlp_fp8
  - override /gate: release
generation:
  batch_size: 8
