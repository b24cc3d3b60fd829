# @package preset
# Elastic generative-AI jobs on mixed GPUs and an oversubscribed Ethernet.
name: contended

load: 0.63
knowledge: online
cluster:
  nodes: 64
  gpus_per_node: 4
  gpu_type: [h100, a100, h100, a100, h100, a100, h100, a100,
             h100, a100, h100, a100, h100, a100, h100, a100]
  cpus_per_node: 64
  memory_gb: 512
  nodes_per_rack: 8
  inside_node_gbps: 2400
  nic_gbps: 100
  uplink_gbps: 100
workload:
  jobs: 400
  sizes: contended
  arrivals: bursty
  burst_size: 8
  sigma: 0.8
  model: resnet50
physics:
  contention: 1.0
  interference: 1.0
  pause: 60.0
