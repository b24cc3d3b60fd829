"""Jobs, model profiles, generators and resampling."""
