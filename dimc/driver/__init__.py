"""Joins the frontend, the passes and the targets into `dimc.compile` and `dimc.interpret`."""
