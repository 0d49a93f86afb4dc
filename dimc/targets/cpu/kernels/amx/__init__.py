"""What the kernels on Intel's AMX share: the tile instructions, and the packing of their factors."""
