# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: bin_pack
placer: pack
mapper: heavy_edge
migrations: 0
migration_cost: 60.0
preemptive: false
blocking: false
