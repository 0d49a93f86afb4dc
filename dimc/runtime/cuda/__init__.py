"""Runs a CUDA artifact's launch plan on NVIDIA's driver, without IREE. All calls in a bucket replay the same graphs."""
