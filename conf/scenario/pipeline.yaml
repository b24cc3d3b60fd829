# @package preset
# Recurring pipeline-parallel jobs on a slow network, with predicted durations.
name: pipeline

load: 0.6
knowledge: online
cluster:
  nodes: 16
  gpus_per_node: 8
  gpu_type: a100
  cpus_per_node: 96
  memory_gb: 1024
  nodes_per_rack: 16384  # one switch
  inside_node_gbps: 2400
  nic_gbps: 10
  uplink_gbps: 9
workload:
  jobs: 800
  sizes: pipeline
  arrivals: poisson
  sigma: 1.2
  model: resnet50
physics:
  contention: 1.0
  pause: 30.0
estimator:
  predictor: forest
