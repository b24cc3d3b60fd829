"""The heuristic schedulers, and the parts that they are made of."""
