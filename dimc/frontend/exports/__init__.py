"""Declaring the functions of an artifact, and tracing their entry and exit."""
