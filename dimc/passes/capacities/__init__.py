"""Keeps sizes on the device. Each dim becomes a buffer's capacity, its true size data, and a failed check a status.

`rewriting` does that for both of its users: `portable` for the xla target, and `buckets` for GPUs.
"""
