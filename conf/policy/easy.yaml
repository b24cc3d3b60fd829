# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: easy
placer: topology
mapper: heavy_edge
