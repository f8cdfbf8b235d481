# @package _global_
# The default suite is too small for this gate. A choice of `prompts` still wins.
defaults:
  - override /prompts: deep

gate:
  name: release
