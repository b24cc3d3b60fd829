defaults:
  - run
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

policies: null
placers: null
knobs: {}
job_replicas: null
batching: auto
vary: {}
metrics: {}
bound: false
hosts: {}

hydra:
  help:
    header: |
      sched-jax compare: run several policies on the same replicas

      policies=[A,B,...]  the first is the baseline; by default a few that suit the scenario
      placers=[P,Q,...]   runs each policy with each of these placers; by default only fifo_skip
      knobs.A.KNOB=       a setting of policy A, such as knobs.srtf.placer=pack
                          A policy may be your own, as FILE.py:NAME
      knobs.A.checkpoint= a list of files, or the out of a sweep over seeds, pools them in one row
      vary.KEY=[LOW,HIGH] draws a setting for each replica, such as vary.cluster.nic_gbps=[10,100]
      metrics.NAME._target_=
                          a metric of your own, as FILE.py:NAME
      bound=true          adds a lower bound on mean JCT, and shows the gap to it
      job_replicas=N      keeps the rows of jobs for the first N replicas only
      batching=auto       vmap runs replicas side by side, as on an accelerator; serial one by one
      hosts=auto          shares the work among the processes of srun; or hosts.coordinator, .count, .rank
      report=false        leaves out report.html and the plots
