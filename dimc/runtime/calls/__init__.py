"""A call's arguments and its result, whatever runs it."""
