# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: asrpt
threshold: 1.5
patience: 1.0
blocking: true
mapper: heavy_edge
