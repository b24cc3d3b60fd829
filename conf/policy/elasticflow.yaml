# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: elasticflow
placer: topology
mapper: heavy_edge
migrations: 0
migration_cost: 60.0
adapt_batch: true
margin: 1.2
keep_bonus: 0.2
