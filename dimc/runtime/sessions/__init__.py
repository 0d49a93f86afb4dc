"""A session is one instance of an artifact's module on one device."""
