"""Opening CPU, CUDA and Vulkan devices, and moving arrays to and from them."""
