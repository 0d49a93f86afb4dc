"""The parts of tools/bench.py and tools/bench_gpu.py."""
