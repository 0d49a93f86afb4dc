"""The rotary encoding that a checkpoint's `rope_parameters` describe."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

import dimc.frontend as rf
from dimc.models.config import Config
from dimc.models.keys import Keys

_ORIGINAL = "original_max_position_embeddings"
_KEYS = Keys(
    honoured=f"""
        rope_type type rope_theta factor {_ORIGINAL} low_freq_factor high_freq_factor partial_rotary_factor
        attention_factor beta_fast beta_slow mscale mscale_all_dim truncate short_factor long_factor
    """
)
_KINDS = {kind: kind for kind in ("default", "linear", "llama3", "yarn", "longrope")}
_PHI_KINDS = {"default": "default"} | dict.fromkeys(["longrope", "su", "yarn"], "longrope")


class CheckpointRotary(rf.RotaryEncoding):
    """A checkpoint's rotary encoding, of each head's first features or of all. It holds for `longest` positions.

    YaRN and LongRoPE also multiply the rotated features by an `amplitude`.
    """

    def __init__(self, config: Config, rope: Config, head: rf.Dim, context: int, base: float) -> None:
        is_phi = config.get("model_type", "") == "phi3"
        kinds = _PHI_KINDS if is_phi else _KINDS
        kind = kinds[rope.choice("rope_type" if "rope_type" in rope.options else "type", kinds, "default")]
        _KEYS.checked(rope)
        if not is_phi:
            rope.require("partial_rotary_factor", 1)
        share = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1.0))
        size = int(head.size * share)
        if not 0 < size <= head.size:
            raise rope.error("partial_rotary_factor", f"expected a share of a head's {head.size} features")
        turned = head if size == head.size else rf.Dim(size, name="turned")
        base = rope.get("rope_theta", base)
        original = config.count(_ORIGINAL, 4096 if is_phi else rope.count(_ORIGINAL, context))
        self.head = head
        self.longest = context
        self.amplitude = 1.0
        if kind == "llama3":
            low = rope.get("low_freq_factor", 1.0)
            high = rope.get("high_freq_factor", 4.0)
            factor = rope.get("factor", 8.0)
            super().__init__(
                turned, base=base, factor=factor, original_length=original, low_freq_factor=low, high_freq_factor=high
            )
            return
        factors = [rope.get("factor", 1.0) if kind == "linear" else 1.0]
        stretch = rope.get("factor", context / original)
        growth = math.log(max(stretch, 1))
        if kind == "yarn":
            factors = _yarn_factors(rope, size, base, original, stretch)
            scales = rope.get("mscale", 0.0), rope.get("mscale_all_dim", 0.0)
            above, below = scales if all(scales) else (1, 0)
            self.amplitude = rope.get("attention_factor", (1 + above * growth / 10) / (1 + below * growth / 10))
        elif kind == "longrope":
            factors = _listed_factors(rope, "short_factor", size // 2)
            self.amplitude = rope.get("attention_factor", math.sqrt(1 + growth / math.log(max(original, 2))))
            # Past that length, transformers computes all of the text again with the other factors.
            if factors != _listed_factors(rope, "long_factor", size // 2):
                self.longest = min(context, original)
        super().__init__(turned, base=base, factor=factors)

    def __call__(self, x: rf.Tensor, position: rf.Tensor) -> rf.Tensor:
        if self.feat_dim == self.head:
            return self._rotated(x, position)
        kept = rf.Dim(self.head.size - self.feat_dim.size, name="kept")
        first, rest = rf.split(x, axis=self.head, out_dims=[self.feat_dim, kept])
        joined, features = rf.concat((self._rotated(first, position), self.feat_dim), (rest, kept))
        return rf.replace_dim(joined, in_dim=features, out_dim=self.head)[0]

    def _rotated(self, x: rf.Tensor, position: rf.Tensor) -> rf.Tensor:
        turned = super().__call__(x, position)
        return turned if self.amplitude == 1 else turned * self.amplitude


def shared_rotary(config: Config, head: rf.Dim, context: int) -> CheckpointRotary:
    """The rotary encoding of a model whose layers all have the same one."""
    rope = config.within("rope_scaling" if config.options.get("rope_scaling") else "rope_parameters")
    return CheckpointRotary(config, rope, head, context, config.get("rope_theta", 1e4))


def layer_rotary(
    config: Config, kind: str, head: rf.Dim, context: int, base: float, is_scaled: bool
) -> CheckpointRotary:
    """The encoding of one kind of layer. If it `is_scaled`, an older file's `rope_scaling` applies to it."""
    rope = config.within("rope_parameters").within(kind)
    scaling: Mapping[str, object] = config.get("rope_scaling", {}) if is_scaled else {}
    # As in transformers, a scaling that names only its `type` does not override the default's `rope_type`.
    options = {**(rope.options or {"rope_type": "default"}), **scaling}
    return CheckpointRotary(config, replace(rope, options=options), head, context, base)


def _yarn_factors(rope: Config, size: int, base: float, original: int, stretch: float) -> list[float]:
    """Return YaRN's factor for each pair of features.

    Pairs that rotate often within the original length keep their rate, and those that rotate rarely are slowed.
    """
    turns = [rope.get("beta_fast", 0.0) or 32, rope.get("beta_slow", 0.0) or 1]
    first, last = (size / 2 * math.log(original / (2 * math.pi * each), base) for each in turns)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, size - 1)
    slowed = np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1)
    return [*1 / (1 - slowed + slowed / stretch)]


def _listed_factors(rope: Config, option: str, pairs: int) -> list[float]:
    factors = rope.get(option, list[float]())
    if len(factors) != pairs or not all(isinstance(each, int | float) and each > 0 for each in factors):
        raise rope.error(option, f"expected {pairs} positive numbers, one for each pair of features that turns")
    return factors
