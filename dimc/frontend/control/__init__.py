"""Branches and loops, and the nested state that they carry."""
