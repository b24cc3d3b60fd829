# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: gavel
placer: topology
mapper: heavy_edge
migrations: 0
migration_cost: 60.0
interval: 360.0
memory_rounds: 30.0
keep_bonus: 0.0
objective: max_min
replan: 0.0
