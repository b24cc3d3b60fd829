# @package preset
# Fine-tuning and pre-training, in bursts, on two types of GPU.
name: genai

load: 0.45
knowledge: online
cluster:
  nodes: 32
  gpus_per_node: 8
  gpu_type: [h100, a100]
  cpus_per_node: 128
  memory_gb: 1024
  nodes_per_rack: 8
  inside_node_gbps: 2400
  nic_gbps: 200
  uplink_gbps: 400
workload:
  jobs: 160
  sizes: genai
  arrivals: bursty
  burst_size: 16
  sigma: 0.8
  model: resnet50
physics:
  contention: 1.0
  pause: 60.0
