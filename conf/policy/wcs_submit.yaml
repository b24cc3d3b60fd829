# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: wcs_submit
placer: heavy_edge
mapper: heavy_edge
preemptive: false
blocking: false
