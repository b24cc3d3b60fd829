# @package preset
# Recurring language-model jobs with data, tensor and pipeline parallelism, among many small ones.
name: llm

load: 0.55
knowledge: online
cluster:
  nodes: 16
  gpus_per_node: 8
  gpu_type: h100
  cpus_per_node: 96
  memory_gb: 1024
  nodes_per_rack: 8
  inside_node_gbps: 3600
  nic_gbps: 200
  uplink_gbps: 400
workload:
  jobs: 800
  sizes: llm
  one_gpu_share: 0.75
  arrivals: bursty
  burst_size: 96
  mean_duration: 1400
  sigma: 1.0
  model: resnet50
physics:
  contention: 1.0
  pause: 120.0
estimator:
  predictor: forest
