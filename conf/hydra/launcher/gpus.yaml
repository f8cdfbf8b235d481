# One job per GPU of this machine, or one at a time where there is none. Needs the `joblib` extra.
defaults:
  - joblib

n_jobs: -1  # as many as there are GPUs
batch_size: 1
pre_dispatch: n_jobs
