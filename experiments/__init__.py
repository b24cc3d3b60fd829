"""The commands, and the experiments that they run. The library imports none of this."""
