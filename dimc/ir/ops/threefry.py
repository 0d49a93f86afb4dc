"""Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (SC11)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.ir.ops.elementwise import Elementwise
from dimc.ir.ops.type_checks import common_dtype
from dimc.ir.types import TensorType

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


@dataclass(frozen=True)
class Threefry(Elementwise):
    """Encrypts a counter of two words with a key of two words, and gives one `word` of the result.

    It is an op of its own because it would take 120 plain ones.
    """

    word: int

    def result_dtype(self, operands: Sequence[TensorType]) -> str:
        if len(operands) != 4 or self.word not in (0, 1):
            raise DimcError("threefry takes four operands, and gives word 0 or 1")
        return common_dtype("threefry", operands, ["int32"])

    def apply(self, arrays: Sequence[Array]) -> Any:
        unsigned = [array.astype(np.uint32) for array in arrays]
        return self.encrypt(unsigned, lambda word, bits: word << bits | word >> 32 - bits).astype(np.int32)

    def encrypt(self, words: Sequence[Any], rotate: Callable[[Any, int], Any]) -> Any:
        """Run the 20 rounds, on anything that has `+` and `^` of 32-bit words."""
        keys = [*words[:2], words[0] ^ words[1] ^ _PARITY]
        left = words[2] + keys[0]
        right = words[3] + keys[1]
        for number in range(20):
            left = left + right
            right = rotate(right, _ROTATIONS[number % 8]) ^ left
            if number % 4 == 3:
                step = number // 4 + 1
                left = left + keys[step % 3]
                right = right + keys[(step + 1) % 3] + step
        return (left, right)[self.word]
