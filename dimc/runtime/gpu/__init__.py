"""The runtime on CUDA and Vulkan."""
