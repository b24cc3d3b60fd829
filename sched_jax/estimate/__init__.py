"""What a real scheduler must guess: job sizes and speeds."""
