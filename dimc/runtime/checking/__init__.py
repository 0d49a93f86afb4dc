"""What `dimc check` and `dimc profile` do with an artifact."""
