"""PyTorch at its best, on the same checkpoints. Each call is one CUDA graph for its exact shape."""
