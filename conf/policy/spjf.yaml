name: spjf
