"""The papers' experiments. Each is computed in one place, for both its table and its figure."""
