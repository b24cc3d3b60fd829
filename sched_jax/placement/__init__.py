"""Placement: choosing the GPUs for jobs whose GPU counts have been decided."""
