"""Merging concurrent calls into one."""
