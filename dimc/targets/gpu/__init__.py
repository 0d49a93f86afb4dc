"""The kernels of the CUDA and Vulkan targets.

A fused op is first stated as a problem over strided operands (`problems`). A back end then writes its kernel, in MLIR
(`tiled`) or in Triton (`triton`).
"""
