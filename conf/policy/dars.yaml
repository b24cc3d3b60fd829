# The defaults of the space `terms`. The scenario chooses the space, and a checkpoint's own knobs go
# before these; `--cfg job` shows those that apply.
name: dars
space: terms
objective: jct
bandwidth_weight: 0.0
steps: 3
sampler: ddim
topology: true
adapt_batch: true
