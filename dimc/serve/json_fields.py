"""Reads a request's JSON and its fields, with errors that name what is wrong."""

import json
import re
from typing import Any

import numpy as np

from dimc.errors import DimcError

MOST_NESTING = 32
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_KINDS = {dict: "an object", list: "an array", str: "a string", int: "a whole number", bool: "true or false"}


def parse(text: bytes) -> Any:
    marks = np.frombuffer(re.sub(rb"[^\[\]{}]+", b"", _STRING.sub(b"", text)), np.uint8)
    if (
        np.cumsum((marks & 2).astype(np.int8) - 1, dtype=np.int32).max(initial=0) > MOST_NESTING
    ):  # "[" and "{" have that bit.
        raise DimcError(f"the JSON is nested more than {MOST_NESTING} deep")
    try:
        return json.loads(text.decode("utf-8-sig"))
    except ValueError as error:
        raise DimcError(f"the request is not JSON: {error}") from None


def field(entry: Any, name: str, kind: type, *, optional: bool = False) -> Any:
    if not isinstance(entry, dict):
        raise DimcError(f'expected an object with "{name}", not {shown(entry)}')
    if type(value := entry.get(name)) is not kind and not (optional and value is None):
        raise DimcError(f'"{name}" must be {_KINDS[kind]}, not {shown(value)}')
    return value


def shown(value: Any) -> str:
    return json.dumps(value)[:60]
