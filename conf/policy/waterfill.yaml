name: waterfill
