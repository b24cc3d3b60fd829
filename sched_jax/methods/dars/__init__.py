"""DARS, the diffusion scheduler. docs/dars.md says what is the paper's and what is ours."""
