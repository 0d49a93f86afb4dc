"""CUDA kernels in Triton. Only `backend` and what it imports need Triton itself."""
