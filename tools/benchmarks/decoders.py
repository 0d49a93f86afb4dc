"""What the benchmarks of the two decoders share."""

import sys
from collections.abc import Sequence
from pathlib import Path

import ctranslate2

PEER = f"CTranslate2 {ctranslate2.__version__}"


def converted(repository: str, kind: str, folder: Path) -> Path:
    """The model in CTranslate2's format."""
    if not (path := folder / f"{Path(repository).name}-{kind}").exists():
        ctranslate2.converters.TransformersConverter(repository).convert(str(path), quantization=kind)
    return path


def require_same(what: str, ours: Sequence[Sequence[int]], theirs: Sequence[Sequence[int]]) -> None:
    for number, (got, expected) in enumerate(zip(ours, theirs, strict=True)):
        if list(got) != list(expected):
            sys.exit(f"error: {what}: row {number} is {list(map(int, got))}, not {list(map(int, expected))}")
    print(f"{what}: the same {sum(map(len, ours))} tokens in {len(ours)} rows")
