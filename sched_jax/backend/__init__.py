"""Array building blocks, compiling and devices: the only home of XLA's tricks."""
