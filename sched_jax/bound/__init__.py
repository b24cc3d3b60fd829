"""A lower bound on a replica's mean JCT. docs/bound.md gives the method and the proof."""
