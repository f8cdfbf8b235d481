# my_conf/nightly.yaml
defaults:
  - config
  - override policy: mlp_fp8
  - override gate: quality
  - _self_
device: cuda
