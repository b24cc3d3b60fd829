"""Model profiles from measurements."""
