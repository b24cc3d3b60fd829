# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: tiresias
placer: topology
mapper: heavy_edge
migrations: 0
migration_cost: 60.0
thresholds: [3250.0, 7200.0]
count_gpus: true
whole_seconds: false
running_first: true
