# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: bin_pack
placer: pack
mapper: heavy_edge
preemptive: false
blocking: false
