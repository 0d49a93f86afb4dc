"""Runs a GPU artifact by its launch plan: buckets, traces, memory and results, whichever driver is underneath."""
