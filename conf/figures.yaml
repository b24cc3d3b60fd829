defaults:
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

figure: all
seed: 0
out: results/figures
overwrite: false

hydra:
  help:
    template: |
      sched-jax figures: draw figures as PNG and PDF, with their data as CSV

      figure=NAME  all, or denoising: one decision of dars in pollux, step by step
      seed=0  out=DIR  overwrite=true
