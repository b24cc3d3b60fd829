# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: asrpt_wc
threshold: 1.5
patience: 0.0
blocking: false
mapper: heavy_edge
