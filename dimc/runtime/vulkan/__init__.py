"""Replays a launch plan on Vulkan, where a call is one command buffer."""
