# What every command shares: Hydra leaves no logs or folders of its own.
hydra:
  run:
    dir: .
  sweep:
    dir: ${oc.select:out,.}
    subdir: .
  output_subdir: null
