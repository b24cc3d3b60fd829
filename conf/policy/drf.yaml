# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: drf
placer: spread
mapper: heavy_edge
migrations: 0
migration_cost: 60.0
adapt_batch: true
cap: 1000000.0
