"""Turns a preset and a user's changes into a simulator."""
