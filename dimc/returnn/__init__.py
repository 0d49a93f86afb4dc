"""Reads RETURNN's configs. dimc stands in for what they import, and never imports RETURNN itself."""
