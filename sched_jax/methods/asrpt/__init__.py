"""A-SRPT, which schedules pipeline jobs by predicted work. See docs/asrpt.md."""
