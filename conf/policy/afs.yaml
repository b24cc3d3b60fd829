# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: afs
placer: topology
mapper: heavy_edge
adapt_batch: true
skip_dips: false
