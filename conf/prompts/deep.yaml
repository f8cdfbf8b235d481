# The large suite, then three generated logbooks that reach up to 8,192 tokens. It is the release gate's default.
defaults:
  - large@short
  - _self_

name: deep
max_new_tokens: 128
