# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: least_interference
mapper: heavy_edge
preemptive: false
blocking: false
