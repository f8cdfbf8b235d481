# Every setting and its default is in src/gates/settings/. `gates --cfg job` prints them all.
defaults:
  - settings
  - model: smollm2_135m
  - prompts: default
  - gate: strict
  - policy: bf16
  - baseline: bf16
  - incumbent: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none
  - _self_

generation:
  max_new_tokens: ${prompts.max_new_tokens}

hydra:
  job:
    name: gates
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${unique:}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${unique:}-sweep
