defaults:
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

steps: null
name: null
gpu_type: t4
inside_node_gbps: 16
nic_gbps: 4.5
data: null
out: results/profiles
overwrite: false

hydra:
  help:
    template: |
      sched-jax fit: fit model profiles to measurements

      steps=FILE    your own model: a CSV of gpus,nodes,local_batch,step_time
      name=NAME     what traces will call it; by default the file's name
      gpu_type=t4  inside_node_gbps=16  nic_gbps=4.5
                    the hardware that it was measured on
      data=DIR      refits the built-in models from the published measurements
      out=DIR       receives profiles.json; overwrite=true replaces one
