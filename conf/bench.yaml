defaults:
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

data: ../shared
replicas: null
peer: null
case: null
own: {}
policies: null
scale: true
parts: null
out: null
overwrite: false

hydra:
  help:
    template: |
      sched-jax bench: measure speed and memory against baselines

      parts=[A,B]   peers policies scaling cores memory startup reading; all these by default
                    fleet: 36,000 jobs on 524,288 GPUs
                    effects: an event of scenario=production, with its effects off and on
                    interfaces: the command, compare, vmap, an environment and a trainer
                    accelerator: the speed of batching=vmap on a GPU or TPU, or else an estimate
                    agreement: fails unless batching=vmap here gives the CPU's results
      scale=false   only peers and policies
      data=DIR      holds the traces of the cases; without them, jobs are generated
      replicas=N    the batch: 256 by default, and 16384 for accelerator
      case=NAME     only philly2000, philly5000, philly or workload6
      own.KEY=      only a case of your own: policy scenario trace load cluster.KEY physics
      peer=COMMAND  another simulator, run on one replica of that case; workload6 by default
      policies=[A]  those whose decisions are timed against Optimus's; all by default
                    For scaling alone, whose rows to time. For effects: srtf and slurm
                    For interfaces: srtf, optimus and dars
                    For accelerator and agreement: srtf, optimus, waterfill and dars by default
      out=DIR       writes scaling.png and its data; overwrite=true

