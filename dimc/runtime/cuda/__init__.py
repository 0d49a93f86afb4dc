"""Replays a launch plan on NVIDIA's driver, without IREE, and exchanges tensors with other libraries."""
