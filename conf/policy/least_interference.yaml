name: least_interference
