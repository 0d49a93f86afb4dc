"""Generated kernels: MLIR `vector` code that IREE compiles into the artifact beside its own dispatches."""
