"""The heads of Whisper's cross-attention that follow the speech, and their scores for a given text."""

from itertools import groupby, product

import dimc.frontend as rf
from dimc.frontend.functional.contraction import exact_matmul
from dimc.models.config import Config
from dimc.models.families.whisper.network import Whisper

_MOST_GUESSED = 32


def alignment_heads(generation: Config, model: Whisper) -> list[tuple[int, int]]:
    """Return the alignment heads as (layer, head). If the checkpoint lists none, the upper layers' heads stand in."""
    layers = len(model.decoder)
    every = [*product(range(layers), range(model.decoder[0].cross.dims.heads.size))]
    # A distilled checkpoint may still list heads of the layers that it has lost.
    listed = generation.get("alignment_heads", list[object]())
    upper = [each for each in every if each[0] >= layers // 2]
    return [each for each in every if [*each] in listed] or upper[:: -(-len(upper) // _MOST_GUESSED)]


def alignment_scores(
    model: Whisper, heads: list[tuple[int, int]], encoded: rf.Tensor, tokens: rf.Tensor, axis: rf.Dim
) -> tuple[rf.Tensor, rf.Dim]:
    """The scores of these heads before their softmax over the frames, and the dim of the heads."""
    dims = model.decoder[0].cross.dims
    memories = model.memories(encoded)
    layers = model.prefill(memories, tokens, axis)
    pieces = []
    for layer, own in groupby(heads, lambda each: each[0]):
        numbers = rf.convert_to_tensor([head for _, head in own], dtype="int32", sparse_dim=dims.heads)
        queries, keys = (rf.gather(each, indices=numbers) for each in (layers[layer].queries, memories[layer].k))
        pieces.append((exact_matmul(queries * dims.head.size**-0.5, keys, reduce=dims.head), numbers.dims[0]))
    return rf.concat(*pieces)
