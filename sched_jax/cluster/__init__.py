"""GPUs, nodes, racks and links."""
