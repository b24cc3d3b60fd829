"""Compiles programs, and runs them on devices and hosts."""
