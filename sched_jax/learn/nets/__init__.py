"""Building blocks of learned policies, which know nothing of clusters."""
