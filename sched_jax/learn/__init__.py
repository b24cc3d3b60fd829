"""Tuning policies on training seeds."""
