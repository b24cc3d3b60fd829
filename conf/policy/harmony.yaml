# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: harmony
mapper: heavy_edge
migrations: 0
migration_cost: 60.0
preemptive: false
blocking: false
