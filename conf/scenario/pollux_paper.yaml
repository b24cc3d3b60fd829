# @package _global_
scenario:
  name: pollux_paper
