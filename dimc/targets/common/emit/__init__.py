"""Typed builders of MLIR text, for scalars, vectors, tensors and the host. They know nothing of a program."""
