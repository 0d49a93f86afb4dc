"""The parts of tools/bench_gpu.py. Only `building` needs the compiler, and it alone needs no PyTorch."""
