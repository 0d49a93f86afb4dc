"""The Triton kernels. Names in capitals are known when a kernel is compiled."""
