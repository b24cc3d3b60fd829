"""DARS with `space=terms`: the sample is a set of scores, from which a knapsack allocates."""
