name: load_balance
