"""Training DARS."""
