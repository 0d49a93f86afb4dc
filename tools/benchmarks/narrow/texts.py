"""Real English that every machine has: the language reference that comes with Python."""

import re
from pydoc_data.topics import topics


def _prose(topic: str) -> list[str]:
    """Its paragraphs, without code, tables and headings."""
    return [" ".join(each.split()) for each in topic.split("\n\n") if re.fullmatch(r"[A-Z].{150,}\.", each, re.DOTALL)]


def paragraphs() -> list[str]:
    return [*dict.fromkeys(each for name in sorted(topics) for each in _prose(topics[name]))]
