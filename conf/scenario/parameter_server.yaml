# @package preset
# Jobs with parameter servers, on six GPU servers and seven CPU servers.
name: parameter_server

load: 0.8
knowledge: online
cluster:
  nodes: 13
  gpus_per_node: [2, 2, 2, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0]
  gpu_type: t4
  cpus_per_node: [8, 8, 8, 8, 8, 8, 16, 16, 16, 16, 16, 16, 16]
  memory_gb: [48, 48, 48, 48, 48, 48, 80, 80, 80, 80, 80, 80, 80]
  nodes_per_rack: 13
  inside_node_gbps: 16
  nic_gbps: 1
  uplink_gbps: 9
workload:
  jobs: 64
  sizes: parameter_server
  arrivals: poisson
  sigma: 0.8
physics:
  contention: 1.0
  pause: 30.0
  round: 600.0
