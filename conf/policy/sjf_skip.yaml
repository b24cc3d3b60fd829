name: sjf_skip
