name: oracle_greedy
