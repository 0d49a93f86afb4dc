"""Streams, and generating tokens for many of them at once."""
