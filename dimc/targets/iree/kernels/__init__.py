"""What the kernels of the CPU and of the GPUs need of the lowering for IREE."""
