"""Transcribes recordings of any length, with the times of their segments and words."""
