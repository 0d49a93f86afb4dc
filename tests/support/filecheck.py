"""Matches IR against lines that it should hold, as LLVM's FileCheck does."""

import re


def assert_lines(text, expected):
    """Each expected line must match a whole line of the text, in their order. In it, `...` stands for anything."""
    lines = iter(text.splitlines())
    for wanted in filter(None, map(str.strip, expected.splitlines())):
        if wanted != "...":
            pattern = ".*".join(map(re.escape, wanted.split("...")))
            assert any(re.fullmatch(pattern, line.strip()) for line in lines), f"no later line is\n{wanted}\nin\n{text}"
