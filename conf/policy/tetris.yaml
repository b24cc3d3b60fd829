# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: tetris
placer: pack
mapper: heavy_edge
migrations: 0
migration_cost: 60.0
work_weight: 1.0
cap: 1000000.0
by_arrival: false
