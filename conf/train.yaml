defaults:
  - run
  - _self_
  - policy: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

policies: null
objective: jct
replicas: 128

hydra:
  help:
    header: |
      sched-jax train: tune knobs on training seeds, and write checkpoint.json

      policy=NAME         starts from the scenario's knobs, or from policy.checkpoint=FILE
      policy.KNOB=        holds that knob fixed
      policies=[A,B]      several, or all, each from its defaults
      objective=jct       or utility; each trial runs 128 replicas by default
