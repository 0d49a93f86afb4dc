"""Keeps an encoder's keys and values in the same pages as its decoder's, so that one block table serves both.

    timesteps of a stream:  | the prompt, for cross-attention | the decoder's tokens, for self attention |
                         0                           source length

A stream has one timestep for each token that it was fed, as that of a language model has.
"""

from dataclasses import dataclass
from typing import Self

import dimc.frontend as rf
from dimc.frontend.core.arithmetic import broadcasting
from dimc.frontend.core.effects import require
from dimc.frontend.core.index_arithmetic import read
from dimc.frontend.nn.kv_cache import History, KVCache
from dimc.models.layers import AttentionMemory


@dataclass(frozen=True)
class StreamLayout:
    """Where a call's tokens lie in their streams.

    A call's tokens lie along `time`. All but the last lie along `prompt`, which is empty once a stream has begun.

    After the call, a stream has the encoder's timesteps along `source`, and then the decoder's along `target`.
    """

    time: rf.Dim
    prompt: rf.Dim
    source: rf.Dim
    target: rf.Dim

    @classmethod
    def of(cls, time: rf.Dim, position: rf.Tensor, source_length: rf.SlotCache, longest: int | None) -> Self:
        """Lay out streams that have `position` timesteps so far, and note the length of any new prompt."""
        count = time.get_size_tensor()
        require(
            rf.where(position == 0, count > 1, count == 1),
            "a stream's first call takes its prompt and the decoder's start token, and each later call one token",
        )
        prompt = rf.maximum(count - 1, 0)
        # This changes no length, but shows the xla target that the stream's pages bound them.
        source = rf.clip_by_value(source_length.read() + prompt, 0, position + count)
        source_length.assign(source)
        target = position + count - source
        if longest:
            require(target <= longest, f"a stream would exceed the decoder's {longest} positions")
        lengths = {"prompt": prompt, "source": source, "target": target}
        return cls(time, *(rf.Dim(each, name=name, max=longest) for name, each in lengths.items()))

    @broadcasting()
    def encoder_timesteps(self, pages: rf.PagedCache) -> rf.Tensor:
        return pages._at(rf.range_over_dim(self.source), self.source)

    @broadcasting()
    def decoder_timesteps(self, pages: rf.PagedCache) -> rf.Tensor:
        return pages._at(self.source.get_size_tensor() + rf.range_over_dim(self.target), self.target)


@dataclass(frozen=True)
class SharedPages(KVCache):
    """One layer's pages, which are its KV cache and, after `extend`, also the memory of its cross-attention.

    `encoded` has the encoder's keys and values for the prompts that begin in this call.
    """

    layout: StreamLayout
    pages: rf.State
    encoded: AttentionMemory

    @property
    def position(self) -> rf.Tensor:
        return self.layout.target.get_size_tensor() - 1

    @broadcasting()
    def extend(self, k: rf.Tensor, v: rf.Tensor, axis: rf.Dim) -> History:
        assert axis == rf.single_step_dim
        layout = self.layout
        place = rf.range_over_dim(layout.time)
        is_of_prompt = place < layout.prompt.get_size_tensor()
        both = (self.pages.k_pages, self.pages.v_pages)
        for pages, own, of_prompt in zip(both, (k, v), (self.encoded.k, self.encoded.v), strict=True):
            # Unlike a concatenation, this pads no row to the longest prompt.
            pages.extend(rf.where(is_of_prompt, read(of_prompt, {layout.prompt: place}), own), axis=layout.time)
        k, v = map(layout.decoder_timesteps, both)
        return History(k, v, layout.target, None, self.pages)

    @property
    def k(self) -> rf.Tensor:
        return self.layout.encoder_timesteps(self.pages.k_pages)

    @property
    def v(self) -> rf.Tensor:
        return self.layout.encoder_timesteps(self.pages.v_pages)

    @property
    def axis(self) -> rf.Dim:
        return self.layout.source
