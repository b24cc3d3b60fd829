name: fifo
