"""Tuning knobs, and training networks."""
