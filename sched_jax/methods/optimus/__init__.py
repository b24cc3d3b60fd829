"""Optimus, which sizes jobs by marginal gain. See docs/policies.md."""
