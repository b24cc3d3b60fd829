# The defaults. A scenario's tuned knobs go before them; `--cfg job` shows those that apply.
name: tiresias
placer: topology
mapper: heavy_edge
thresholds: [3250.0, 7200.0]
count_gpus: true
whole_seconds: false
running_first: true
