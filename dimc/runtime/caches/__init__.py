"""The pools of a function's caches, and the streams that share them."""
