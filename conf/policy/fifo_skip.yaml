name: fifo_skip
