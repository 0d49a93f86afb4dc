"""What the generated kernels of all targets share."""
