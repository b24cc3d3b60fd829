name: qssf
