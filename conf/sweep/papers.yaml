# @package _global_
# The papers' methods and the best heuristics in `contended`, at three loads.
defaults:
  - override /scenario: contended

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      policy: dars,meta,optimus,asrpt,waterfill,forecaster
      load: 0.4,0.5,0.63
