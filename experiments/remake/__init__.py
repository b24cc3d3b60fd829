"""Remakes the tuned knobs, tables and figures that this repository ships."""
