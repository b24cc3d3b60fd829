defaults:
  - run
  - _self_
  - policy: fifo
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    header: |
      sched-jax simulate: run one policy

      policy=NAME         default fifo
      policy.KNOB=        one of its settings, such as policy.placer=pack
