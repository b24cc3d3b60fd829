# The keys of `compare` and `simulate`. Null or empty: as the scenario has it.
defaults:
  - common
  - _self_
  - scenario: pollux
  - physics: null

trace: null
read: {}
load: null
cluster: {}
workload: {}
knowledge: null
estimator: {}
replicas: null
resample: true
seed: 0
trim: 0.0
out: results/${oc.env:SCHED_JAX_SWEEP_FOLDER,${now:%Y-%m-%d_%H-%M-%S}}
overwrite: false
report: true

hydra:
  help:
    footer: |
      scenario=NAME       a preset of cluster, workload, physics and knowledge
      trace=FILE          jobs from a file: sacct's output, a public trace, CSV or Parquet
      read.KEY=           fields columns encoding time_unit throughputs start end vc state max_gpus
      load=X              offered load, as a share of the GPUs; rescales a trace
      replicas=N          clusters to simulate: 256, or 1 with a trace
      resample=false      make every replica the trace itself
      seed=N  trim=SHARE  out=DIR  overwrite=true
      knowledge=NAME      oracle, or online: estimates of job sizes and speeds
      estimator.KEY=      size_error speed_error loss_fit speed_fit predictor unseen refit_every
      physics=ideal       no network and no pauses
      physics.KEY=        network contention interference pause round fixed_nic_share
      cluster.KEY=        nodes gpus_per_node gpu_type cpus_per_node memory_gb nodes_per_rack
                          inside_node_gbps nic_gbps uplink_gbps bandwidth_gbps file
      workload.KEY=       jobs arrivals daily_swing burst_size sizes task one_gpu_share
                          mean_duration sigma pareto_shape gpus gpu_shares generator model profiles
                          block history

      -m sweeps over values (load=0.5,0.7); --config-dir DIR adds your own YAML files.
    template: |
      ${hydra.help.header}
      ${hydra.help.footer}
      $APP_CONFIG_GROUPS
