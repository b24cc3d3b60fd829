"""The engine: state, network, one step, metrics and the batched runner."""
