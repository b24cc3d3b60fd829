"""Trace readers and result files."""
