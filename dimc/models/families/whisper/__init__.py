"""Whisper, from a waveform of at most 30 s to the tokens of its text."""

from typing import Any

import numpy as np

import dimc.frontend as rf
from dimc.frontend.exports.declaration import Export, Spec, export
from dimc.frontend.search.greedy_search import scored_sample
from dimc.models.beams import Beam
from dimc.models.config import Config
from dimc.models.families.whisper.alignment import alignment_heads, alignment_scores
from dimc.models.families.whisper.decoding import DECODING_KEYS, Transcriber
from dimc.models.families.whisper.network import NAMES, Whisper
from dimc.models.generation import OLDER_KEYS
from dimc.models.keys import MODEL_KEYS, Keys
from dimc.models.pretrained import Pretrained, Tensors
from dimc.support.lazy_weights import converted, find

_BEAM = 5
KEYS = (
    MODEL_KEYS
    | OLDER_KEYS
    | Keys(harmless=" ".join([DECODING_KEYS.honoured, DECODING_KEYS.harmless, *DECODING_KEYS.refused]))
    | Keys(
        honoured="""
            vocab_size num_mel_bins d_model activation_function max_source_positions max_target_positions
            encoder_layers encoder_attention_heads encoder_ffn_dim decoder_layers decoder_attention_heads
            decoder_ffn_dim tie_word_embeddings forced_decoder_ids
        """,
        # These are of training, of other heads and of the times of words. The last line repeats the encoder's sizes.
        harmless="""
            *_layerdrop init_std apply_spec_augment mask_time_* mask_feature_*
            classifier_proj_size use_weighted_layer_sum median_filter_width
            num_hidden_layers num_key_value_heads
        """,
        refused={"scale_embedding": [False]},
        aliases={"hidden_size": "d_model", "num_attention_heads": "encoder_attention_heads"},
    )
)


def build(config: Config) -> Pretrained:
    """Build Whisper, its functions, and the settings by which `dimc.Pipeline` decodes with them."""
    config.architecture(["WhisperForConditionalGeneration"])
    config = KEYS.checked(config)
    model = Whisper(config)
    batch = rf.Dim(name="batch")
    transcriber = Transcriber(config, model, batch, rf.Dim(name="samples", over=batch, max=model.features.window.size))
    generation = transcriber.generation
    prompt_tokens = transcriber.prompt_tokens
    # The windows are judged by their mean log-probability, which is the score at a penalty of 1.
    generation.require("length_penalty", 1)
    beam = Beam.of(generation, _BEAM)
    functions = [
        *_audio_functions(transcriber, beam, prompt_tokens.translates),
        *_long_form_functions(transcriber, beam),
    ]
    whisper = {
        "window": model.features.window.size,
        "stride": model.features.window.size // model.frames.size,
        "margins": model.features.margins,
        "first_timestamp": transcriber.first_timestamp,
        "start": transcriber.start,
        "previous": generation.count("prev_sot_token_id", transcriber.no_speech - 1),
        "positions": model.decoder_positions.in_dim.size,
        "tasks": prompt_tokens.tasks,
        "languages": prompt_tokens.languages,
        "translates": prompt_tokens.translates,
        "thresholds": _thresholds(generation, model.words.in_dim.size),
    }
    settings = {"sampling_rate": model.features.sampling_rate, "beam": beam.is_default, "whisper": whisper}
    return Pretrained(model, functions, settings, "model.", NAMES, _prepared, None if model.head else model.untie)


def _thresholds(generation: Config, vocab_size: int) -> dict[str, float]:
    """Return the thresholds that the checkpoint gives.

    Its compression ratio is, as in transformers, of tokens and not of text.
    """
    keys = {name: f"{name}_threshold" for name in ("no_speech", "logprob", "compression_ratio")}
    thresholds = {
        name: generation.get(key, 0.0) for name, key in keys.items() if generation.options.get(key) is not None
    }
    if "compression_ratio" in thresholds:
        thresholds["token_bytes"] = (vocab_size.bit_length() + 7) // 8
    return thresholds


def _prompt_specs(batch: rf.Dim) -> dict[str, Spec]:
    return {"language": Spec([batch], "int32"), "translate": Spec([], "bool"), "timestamps": Spec([], "bool")}


def _audio_functions(transcriber: Transcriber, beam: Beam, translates: bool) -> list[Export]:
    """Export the functions that transcribe a clip of at most one window in a single search."""
    model = transcriber.model
    batch = transcriber.batch
    specs = {"audio": Spec([batch, transcriber.samples], "float32")}

    @export(specs, model=model)
    def transcribe(audio: rf.Tensor) -> dict[str, rf.Tensor]:
        """Transcribe without timestamps, and in the language that it detects, unless the checkpoint names a language or
        a task.
        """
        search, prompt = transcriber.search(audio, rf.full(dims=[batch], fill_value=-1), translates, False)
        return {"tokens": rf.search.greedy(**search)[0], "language": prompt.language}

    @export(specs | _prompt_specs(batch), model=model)
    def decode(audio: rf.Tensor, **inputs: Any) -> dict[str, rf.Tensor]:
        search, prompt = transcriber.search(audio, **inputs)
        return {"tokens": rf.search.greedy(**search)[0], "language": prompt.language}

    @export(specs | _prompt_specs(batch), model=model)
    def decode_beam(audio: rf.Tensor, **inputs: Any) -> dict[str, rf.Tensor]:
        search, prompt = transcriber.search(audio, **inputs)
        return {"tokens": beam.search(**search)[0], "language": prompt.language}

    return [transcribe, decode, decode_beam]


def _long_form_functions(transcriber: Transcriber, beam: Beam) -> list[Export]:
    """Export the separate steps with which `dimc.Pipeline` transcribes: features, encoder, searches and alignment."""
    model = transcriber.model
    batch = transcriber.batch
    mels = model.features.mels
    padded = rf.Dim(model.features.window.size + sum(model.features.margins), name="padded")
    time = rf.Dim(2 * model.frames.size, name="time")
    encoding = Spec([batch, model.frames, model.words.out_dim], "float32")
    positions = model.decoder_positions.in_dim.size
    context = rf.Dim(name="context", max=positions // 2)
    text = rf.Dim(name="text", over=batch, max=positions)
    specs = {"encoded": encoding, "previous": Spec([context], "int32"), "max_steps": Spec([], "int32")}
    specs |= _prompt_specs(batch)

    def searching(
        encoded: rf.Tensor, previous: rf.Tensor, max_steps: rf.Tensor, **inputs: Any
    ) -> tuple[dict[str, Any], rf.State]:
        memories = model.memories(encoded)
        caches = [layer.cache for layer in model.prefill(memories, rf.expand_dim(previous, batch), context)]
        search, prompt = transcriber.search_encoded(memories, caches, **inputs)
        return search | {"max_steps": rf.minimum(search["max_steps"], max_steps)}, prompt

    def scored(prompt: rf.State, tokens: rf.Tensor, score: rf.Tensor) -> dict[str, rf.Tensor]:
        return {
            "tokens": tokens,
            "language": prompt.language,
            "avg_logprob": score,
            "no_speech_prob": prompt.no_speech_prob,
        }

    @export({"audio": Spec([batch, padded], "float32")}, model=model)
    def log_mel(audio: rf.Tensor) -> dict[str, rf.Tensor]:
        """The decimal logarithms of the mel energies of a window with half a frame on each side."""
        levels, frames = model.features.levels(audio, padded)
        return {"levels": levels.copy_transpose([batch, frames, mels])}

    @export({"features": Spec([batch, time, mels], "float32")}, model=model)
    def encode_features(features: rf.Tensor) -> dict[str, rf.Tensor]:
        return {"encoded": model.encode(features, time).copy_transpose(encoding.dims)}

    @export(specs | {"temperature": Spec([], "float32"), "seed": Spec([], "int32")}, model=model)
    def decode_encoded(temperature: rf.Tensor, seed: rf.Tensor, **inputs: Any) -> dict[str, rf.Tensor]:
        """Decode windows that are encoded already. The `previous` tokens come before the start token in each row."""
        search, prompt = searching(**inputs)
        tokens, score, _ = scored_sample(**search, temperature=temperature, seed=seed)
        return scored(prompt, tokens, score)

    @export(specs, model=model)
    def decode_encoded_beam(**inputs: Any) -> dict[str, rf.Tensor]:
        search, prompt = searching(**inputs)
        return scored(prompt, *beam.search(**search))

    @export({"encoded": encoding, "tokens": Spec([batch, text], "int32")}, model=model)
    def align(encoded: rf.Tensor, tokens: rf.Tensor) -> dict[str, rf.Tensor]:
        scores, heads = alignment_scores(model, alignment_heads(transcriber.generation, model), encoded, tokens, text)
        return {"scores": scores.copy_transpose([batch, text, heads, model.frames])}

    return [log_mel, encode_features, decode_encoded, decode_encoded_beam, align]


def _prepared(tensors: Tensors) -> Tensors:
    """Complete a checkpoint's tensors.

    The keys' projections get a bias of zeros. The decoder is bound by memory bandwidth, so its weights become float16
    wherever that loses nothing.
    """
    keys = [name for name in tensors if name.endswith("k_proj.weight")]
    prepared = {name.replace("weight", "bias"): np.zeros(tensors[name].shape[0], np.float32) for name in keys} | tensors
    for name, tensor in prepared.items():
        is_wide = name.startswith("decoder.") and tensor.dtype == np.float32
        if is_wide and find(tensor, lambda piece: piece.astype(np.float16) != piece) is None:
            prepared[name] = converted(tensor, np.dtype(np.float16))
    return prepared
