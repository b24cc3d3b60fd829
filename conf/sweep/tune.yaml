# @package _global_
# Optuna searches two of waterfill's knobs, on a seed that no report uses.
defaults:
  - override /policy: waterfill
  - override /hydra/sweeper: optuna

seed: 2147483648
replicas: 64
report: false

hydra:
  mode: MULTIRUN
  sweeper:
    direction: minimize
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
    params:
      policy.keep_bonus: interval(0.0, 0.5)
      policy.work_exponent: interval(0.0, 1.0)
