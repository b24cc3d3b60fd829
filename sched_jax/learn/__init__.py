"""Trainers for any network. They know the simulator, but no particular method."""
