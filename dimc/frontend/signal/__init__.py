"""Sliding windows, and what is made of them: convolution, pooling and Fourier transforms."""
