"""Lowers a program to IREE's input: its functions, entry points and globals. The ops' own rules are in `rules`."""
