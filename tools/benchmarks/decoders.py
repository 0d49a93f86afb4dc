"""What the benchmarks of the two decoders share."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ctranslate2

PEER = f"CTranslate2 {ctranslate2.__version__}"


def converted(repository: str, kind: Callable[..., Any], threads: int) -> Any:
    """The model in CTranslate2, in float32."""
    with tempfile.TemporaryDirectory() as name:
        folder = str(Path(name) / "model")
        ctranslate2.converters.TransformersConverter(repository).convert(folder, quantization="float32")
        return kind(folder, compute_type="float32", intra_threads=threads, inter_threads=1)


def require_same(what: str, ours: Sequence[Sequence[int]], theirs: Sequence[Sequence[int]]) -> None:
    for number, (got, expected) in enumerate(zip(ours, theirs, strict=True)):
        if list(got) != list(expected):
            sys.exit(f"error: {what}: row {number} is {list(map(int, got))}, not {list(map(int, expected))}")
    print(f"{what}: the same {sum(map(len, ours))} tokens in {len(ours)} rows")
