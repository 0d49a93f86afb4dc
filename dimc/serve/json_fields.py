"""Reads a request's JSON and its fields, with errors that name what is wrong."""

import json
import re
from typing import Any

import numpy as np

from dimc.errors import DimcError

MOST_NESTING = 32
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_KINDS = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "true or false"}


def parse(text: bytes) -> Any:
    if text.count(b"[") + text.count(b"{") > MOST_NESTING and _nesting(text) > MOST_NESTING:
        raise DimcError(f"the JSON is nested more than {MOST_NESTING} deep")
    try:
        return json.loads(text.decode("utf-8-sig"))
    except ValueError as error:
        raise DimcError(f"the request is not JSON: {error}") from None


def _nesting(text: bytes) -> int:
    marks = np.frombuffer(re.sub(rb"[^\[\]{}]+", b"", _STRING.sub(b"", text)), np.uint8)
    steps = (marks & 2).astype(np.int8) - 1  # "[" and "{" have that bit.
    return int(np.cumsum(steps, dtype=np.int32).max(initial=0))


def field(entry: Any, name: str, kind: type, *, optional: bool = False) -> Any:
    if not isinstance(entry, dict):
        raise DimcError(f'expected an object with "{name}", not {shown(entry)}')
    if type(value := entry.get(name)) is not kind and not (optional and value is None):
        raise DimcError(f'"{name}" must be {_KINDS[kind]}, not {shown(value)}')
    return value


def is_tokens(given: object) -> bool:
    return isinstance(given, list) and all(type(each) is int and abs(each) < 2**31 for each in given)


def shown(value: Any) -> str:
    return json.dumps(value)[:60]
