defaults:
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

data: null
out: results/profiles
overwrite: false

hydra:
  help:
    template: |
      sched-jax fit: fit model profiles to measurements

      data=DIR      holds pollux/ and sia/, as their authors published them
      out=DIR       receives profiles.json; overwrite=true replaces one
