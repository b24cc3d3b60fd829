"""Runs policies on a scenario, and stores the results."""
