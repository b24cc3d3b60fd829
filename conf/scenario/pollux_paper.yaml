# @package _global_
# `pollux`, with the physics and the policies' conventions of its authors' simulator.
defaults:
  - pollux
  - _self_

scenario:
  name: pollux_paper
  preset: pollux_paper
  conventions:
    tiresias: {placer: emptiest, thresholds: [57600], count_gpus: true, running_first: false}
    optimus: {placer: emptiest, adapt_batch: false}
    pollux: {placer: pack, fairness: 1, restart_cost: 30, growth: 2, interval: 60}
    drf: {adapt_batch: false}
    themis: {adapt_batch: false}
    afs: {adapt_batch: false}
    waterfill: {adapt_batch: false}
    dars: {adapt_batch: false}

physics:
  contention: 0.0
  round: 60.0
