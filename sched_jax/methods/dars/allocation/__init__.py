"""DARS with `space=allocation`: the sample is each job's GPU count, GPU type and nodes."""
