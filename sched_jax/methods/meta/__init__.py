"""The meta-learned placer and its learned baselines. See docs/meta.md."""
