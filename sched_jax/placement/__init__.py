"""From GPU counts to GPUs."""
