"""Beam search as a checkpoint's generation_config.json asks for it."""

from dataclasses import dataclass
from typing import Any, Self

import dimc.frontend as rf
from dimc.frontend.search.label_synchronous import best_hypothesis
from dimc.models.config import Config
from dimc.models.keys import Keys

BEAM_KEYS = Keys(honoured="num_beams length_penalty early_stopping")


@dataclass(frozen=True)
class Beam:
    dim: rf.Dim
    is_default: bool
    length_penalty: float
    early_stopping: bool | str

    @classmethod
    def of(cls, generation: Config, usual_size: int) -> Self:
        size = generation.count("num_beams", 1)
        choices: list[bool | str] = [False, True, "never"]
        return cls(
            rf.Dim(size if size > 1 else usual_size, name="beam"),
            size > 1,
            generation.get("length_penalty", 1.0),
            generation.choice("early_stopping", choices, False),
        )

    def search(self, **search: Any) -> tuple[rf.Tensor, rf.Tensor]:
        """The best tokens and their score, from the arguments of `rf.search.greedy`."""
        tokens, score, _ = best_hypothesis(
            **search, beam=self.dim, length_exponent=self.length_penalty, early_stopping=self.early_stopping
        )
        return tokens, score
