# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: srsf
placer: topology
mapper: heavy_edge
preemptive: true
blocking: false
