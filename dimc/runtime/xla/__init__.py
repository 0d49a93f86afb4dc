"""Runs the artifacts of the xla target on jaxlib."""
