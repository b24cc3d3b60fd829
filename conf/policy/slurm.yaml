# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: slurm
weight_age: 0.0
weight_job_size: 0.0
weight_fairshare: 0.0
weight_qos: 0.0
favor_small: false
max_age: 604800.0
decay_half_life: 604800.0
backfill: true
bf_window: 86400.0
default_time: 31536000.0
reservations: 32
mapper: heavy_edge
