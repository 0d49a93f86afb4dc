"""The benchmarks of bfloat16, w8a8 and int4, each beside the peer that people deploy in that precision."""
