"""Runs IREE's compiler, and caches what it builds."""
