"""Speed and memory, measured against baselines in one run."""
