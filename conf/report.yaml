defaults:
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

runs: null
out: null
overwrite: false

hydra:
  help:
    template: |
      sched-jax report: join runs into report.html, with PDF plots and leaderboard.tex

      runs=DIR   the out of a run or a sweep. Of trainings, it draws the learning curves' mean and band
      out=DIR    runs by default, where an earlier report is renewed; elsewhere overwrite=true does that
