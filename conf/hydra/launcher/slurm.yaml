# One Slurm job with one GPU for each job of the sweep. Needs the `slurm` extra.
defaults:
  - submitit_slurm

gpus_per_node: 1
cpus_per_task: 4
mem_gb: 32
timeout_min: 60
