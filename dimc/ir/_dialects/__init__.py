"""MLIR looks here for the Python module of a dialect. Without one, every op handle retries a failed import."""
