# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: gittins
placer: topology
mapper: heavy_edge
migrations: 0
migration_cost: 60.0
keep_bonus: 0.5
