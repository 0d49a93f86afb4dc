"""Narrow numbers in 32-bit words, as dot products take them, and the kernels' outputs in that form."""
