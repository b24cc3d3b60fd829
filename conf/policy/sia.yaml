name: sia
