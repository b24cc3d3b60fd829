# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: meta
mapper: heavy_edge
migrations: 0
migration_cost: 60.0
adapt_batch: true
work_exponent: 0.2
rank_exponent: 0.5
priority_exponent: 0.0
keep_bonus: 0.1
spread_discount: 0.0
traffic_penalty: 0.0
by_type: false
moves: 1
measure_every: 1
forgetting: 0.005
