# @package _global_
scenario:
  name: genai
