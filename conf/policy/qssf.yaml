# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: qssf
placer: topology
mapper: heavy_edge
migrations: 0
migration_cost: 60.0
history_weight: 0.1
blocking: true
