defaults:
  - common
  - _self_
  - scenario: pollux
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

replicas: 1024
seed: 0
data: null
out: results/leaderboards
overwrite: false

hydra:
  help:
    template: |
      sched-jax leaderboard: rank every policy on a scenario, and write SCENARIO.md

      scenario=NAME  pollux, pollux_paper, parameter_server or genai
      replicas=1024  seed=0  out=DIR  overwrite=true
      data=DIR       holds pollux/, to set pollux_paper beside the published results
