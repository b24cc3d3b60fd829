name: sjf
