"""The parts of tools/bench_gpu.py. Only `peer` needs PyTorch."""
