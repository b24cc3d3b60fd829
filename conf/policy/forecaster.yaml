# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: forecaster
mapper: heavy_edge
migrations: 2
migration_cost: 60.0
adapt_batch: true
work_exponent: 0.2
rank_exponent: 1.0
keep_bonus: 0.1
traffic_penalty: 0.0
odd_discount: 0.1
