"""One folder for each paper's method: its policy, network, training and weights."""
