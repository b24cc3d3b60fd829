# A checkpoint's own knobs go before these.
name: dars
objective: jct
bandwidth_weight: 0.0
steps: 3
sampler: ddim
topology: true
adapt_batch: true
