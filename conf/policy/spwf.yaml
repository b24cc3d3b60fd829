name: spwf
