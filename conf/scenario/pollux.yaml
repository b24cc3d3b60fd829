# @package preset
# The testbed and the jobs of the Pollux measurements. The racks and their uplinks are assumed.
name: pollux

load: 0.7
knowledge: oracle
cluster:
  nodes: 16
  gpus_per_node: 4
  gpu_type: t4
  cpus_per_node: 48
  memory_gb: 192
  nodes_per_rack: 4
  inside_node_gbps: 16
  nic_gbps: 4.5
  uplink_gbps: 9
workload:
  jobs: 160
  sizes: pollux
  arrivals: poisson
  model: imagenet
physics:
  contention: 1.0
  pause: 30.0
