"""Whisper, from a waveform of at most 30 s to the tokens of its text."""

from typing import Any

import numpy as np

import dimc.frontend as rf
from dimc.frontend.exports.declaration import Spec, export
from dimc.models.config import Config
from dimc.models.pretrained import Pretrained, Tensors
from dimc.models.whisper.decoding import Transcriber
from dimc.models.whisper.network import NAMES, Whisper

_BEAM = 5


def build(config: Config) -> Pretrained:
    config.architecture(["WhisperForConditionalGeneration"])
    config.require("scale_embedding", False)
    config.require("tie_word_embeddings", True)
    model = Whisper(config)
    batch = rf.Dim(name="batch")
    samples = rf.Dim(name="samples", over=batch, max=model.features.window.size)
    beam = rf.Dim(_BEAM, name="beam")
    transcriber = Transcriber(config, model, batch, samples)
    audio = Spec([batch, samples], "float32")
    flag = Spec([], "bool")
    specs = {"audio": audio, "language": Spec([batch], "int32"), "translate": flag, "timestamps": flag}

    @export({"audio": audio}, model=model)
    def transcribe(audio: rf.Tensor) -> dict[str, rf.Tensor]:
        """In the language that it detects, without timestamps."""
        search, language = transcriber.search(audio, rf.full(dims=[batch], fill_value=-1), False, False)
        return {"tokens": rf.search.greedy(**search)[0], "language": language}

    @export(specs, model=model)
    def decode(**inputs: Any) -> dict[str, rf.Tensor]:
        search, language = transcriber.search(**inputs)
        return {"tokens": rf.search.greedy(**search)[0], "language": language}

    @export(specs, model=model)
    def decode_beam(**inputs: Any) -> dict[str, rf.Tensor]:
        search, language = transcriber.search(**inputs)
        tokens, _, _ = rf.search.beam_search(**search, beam=beam, length_exponent=1)
        return {"tokens": rf.gather(tokens, indices=0, axis=beam), "language": language}

    whisper = {
        "window": model.features.window.size,
        "stride": model.features.window.size // model.frames.size,
        "first_timestamp": transcriber.first_timestamp,
        "languages": transcriber.languages,
    }
    settings = {"sampling_rate": model.features.sampling_rate, "whisper": whisper}
    return Pretrained(model, [transcribe, decode, decode_beam], settings, "model.", NAMES, _prepared)


def _prepared(tensors: Tensors) -> Tensors:
    """Keys have no bias. And the decoder, which waits for memory, gets the float16 that it was trained in."""
    keys = [name for name in tensors if name.endswith("k_proj.weight")]
    prepared = {name.replace("weight", "bias"): np.zeros(len(tensors[name]), np.float32) for name in keys} | tensors
    for name, tensor in prepared.items():
        if name.startswith("decoder.") and tensor.dtype == np.float32:
            with np.errstate(over="ignore"):
                half = tensor.astype(np.float16)
            prepared[name] = half if np.array_equal(half, tensor) else tensor
    return prepared
