# @package preset
# Rigid jobs that slow each other when they share a node.
name: interference
conventions:
  # Placers are compared here, so Tetris keeps their job order and only chooses nodes.
  tetris: {by_arrival: true, placer: emptiest}

load: 0.5  # only for other jobs than the mix's: each of its tasks has a load of its own
knowledge: online
cluster:
  nodes: 8
  gpus_per_node: 8
  gpu_type: v100
  cpus_per_node: 96
  memory_gb: 768
  nodes_per_rack: 4
  inside_node_gbps: 1200
  nic_gbps: 100
  uplink_gbps: 200
workload:
  jobs: 160
  sizes: interference
  arrivals: poisson
  sigma: 0.8
  model: resnet50_b64
physics:
  contention: 1.0
  interference: 1.0
  pause: 30.0
