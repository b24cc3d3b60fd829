# @package preset
# `pollux`, with the physics and the policies' conventions of its authors' simulator.
name: pollux_paper
conventions:
  tiresias: {placer: emptiest, thresholds: [57600], count_gpus: true, running_first: false}
  optimus: {placer: emptiest, adapt_batch: false}
  pollux: {placer: pack, fairness: 1, restart_cost: 30, growth: 2, interval: 60}
  drf: {adapt_batch: false}
  themis: {adapt_batch: false}
  afs: {adapt_batch: false}
  waterfill: {adapt_batch: false}
  dars: {adapt_batch: false}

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
  contention: 0.0
  pause: 30.0
  round: 60.0
