"""The built-in policies by name."""
