"""Kernels with a thread for a few elements of a result, which it works out from the leaves of a chain of ops.

IREE's own code for a gather follows the order of its dims, not that of the memory, and fuses it with no reduction.
"""
