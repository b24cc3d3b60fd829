# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: sia
placer: topology
mapper: heavy_edge
migrations: 0
migration_cost: 60.0
adapt_batch: true
fairness: 0.5
restart_cost: 30.0
growth: 2.0
interval: 60.0
idle_penalty: 1.1
