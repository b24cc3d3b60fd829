# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: sjf
placer: topology
mapper: heavy_edge
migrations: 0
migration_cost: 60.0
preemptive: false
blocking: true
