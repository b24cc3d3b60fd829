"""The effects, and the code that carries them out."""
