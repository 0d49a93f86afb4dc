"""The architectures that are written by hand, each built from its config.json."""
