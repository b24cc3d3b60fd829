# @package _global_
# How much the network matters.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      policy: optimus,waterfill,dars
      cluster.nic_gbps: 2,4.5,10,25
