# @package _global_
scenario:
  name: parameter_server
