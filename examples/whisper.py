"""Whisper-tiny, from a waveform to the tokens of its English text in one call.

    dimc compile examples/whisper.py -o whisper.vmfb
    python examples/whisper.py whisper.vmfb speech.wav

The weights come from Hugging Face, unless --weights names a folder or file that holds them.
"""

import argparse
import sys
import wave
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import dimc
import dimc.frontend as rf

REPOSITORY = "openai/whisper-tiny"
RATE = 16000
PROMPT = [50258, 50259, 50359, 50363]  # A transcript, in English, not translated, without timestamps.
SPACE = 220
END = 50257
# Symbols that nobody speaks, and control tokens.
NEVER = np.fromstring(
    """1 2 7 8 9 10 14 25 26 27 28 29 31 58 59 60 61 62 63 90 91 92 93 359 503 522 542 873 893 902 918 922 931 1350 1853
    1982 2460 2627 3246 3253 3268 3536 3846 3961 4183 4667 6585 6647 7273 9061 9383 10428 10929 11938 12033 12331 12562
    13793 14157 14635 15265 15618 16553 16604 18362 18956 20075 21675 22520 26130 26161 26435 28279 29464 31650 32302
    32470 36865 42863 47425 49870 50254 50258 50358 50359 50360 50361 50362""",
    int,
    sep=" ",
)

batch = rf.Dim(name="batch")
samples = rf.Dim(name="samples", over=batch, max=30 * RATE)
window = rf.Dim(30 * RATE, name="window")
mels = rf.Dim(80, name="mels")
frames = rf.Dim(1500, name="frames")
vocab = rf.Dim(51865, name="vocab")
positions = rf.Dim(448, name="positions")
width = rf.Dim(384, name="width")
inner = rf.Dim(1536, name="inner")
heads = rf.Dim(6, name="heads")
beam = rf.Dim(5, name="beam")
ATTENTION = {"key_dim_total": width, "value_dim_total": width, "num_heads": heads}


def mel_filters() -> np.ndarray:
    """[bins, mels]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    points = np.linspace(0, 15 + np.log(RATE / 2000) / step, mels.size + 2)
    hertz = np.where(points < 15, points * 200 / 3, 1000 * np.exp(step * (points - 15)))
    corners = np.lib.stride_tricks.sliding_window_view(hertz, 3)
    return np.transpose([np.interp(np.linspace(0, RATE / 2, 201), at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])


def log_mel(audio: rf.Tensor) -> tuple[rf.Tensor, rf.Dim]:
    """Whisper always hears 30 s: silence follows a shorter row."""
    audio, _ = rf.slice(audio, axis=samples, size=window)
    audio, (padded,) = rf.pad(audio, axes=[window], padding=[(200, 199)], mode="reflect")
    spectrum, time, bins = rf.stft(audio, in_spatial_dim=padded, frame_step=160, frame_length=400)
    filters = rf.convert_to_tensor(mel_filters(), dims=[bins, mels], dtype="float32")
    energies = rf.matmul(rf.real(spectrum) ** 2 + rf.imag(spectrum) ** 2, filters, reduce=bins)
    levels = rf.log(rf.maximum(energies, 1e-10)) / np.log(10)
    return rf.maximum(levels, rf.reduce_max(levels, axis=[time, mels]) - 8) / 4 + 1, time


class Layer(rf.Module):
    def __init__(self) -> None:
        self.self_attn_layer_norm, self.final_layer_norm = (rf.LayerNorm(width, eps=1e-5) for _ in range(2))
        self.fc1 = rf.Linear(width, inner)
        self.fc2 = rf.Linear(inner, width)

    def feed_forward(self, x: rf.Tensor) -> rf.Tensor:
        return x + self.fc2(rf.gelu(self.fc1(self.final_layer_norm(x))))


class EncoderLayer(Layer):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn = rf.SelfAttention(width, width, **ATTENTION)

    def __call__(self, x: rf.Tensor) -> rf.Tensor:
        return self.feed_forward(x + self.self_attn(self.self_attn_layer_norm(x), axis=frames))


class Encoder(rf.Module):
    def __init__(self) -> None:
        self.conv1 = rf.Conv1d(mels, width, 3, padding=1)
        self.conv2 = rf.Conv1d(width, width, 3, padding=1, strides=2)
        self.embed_positions = rf.Embedding(frames, width)
        self.layer_norm = rf.LayerNorm(width, eps=1e-5)
        self.layers = rf.Sequential(EncoderLayer() for _ in range(4))

    def __call__(self, audio: rf.Tensor) -> rf.Tensor:
        x, time = log_mel(audio)
        x, time = self.conv1(x, in_spatial_dim=time)
        x, _ = self.conv2(rf.gelu(x), in_spatial_dim=time, out_spatial_dim=frames)
        return self.layer_norm(self.layers(rf.gelu(x) + self.embed_positions.weight))


class DecoderLayer(Layer):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn = rf.CausalSelfAttention(width, width, **ATTENTION)
        self.encoder_attn = rf.CrossAttention(width, width, width, **ATTENTION)
        self.encoder_attn_layer_norm = rf.LayerNorm(width, eps=1e-5)

    def __call__(
        self, x: rf.Tensor, axis: rf.Dim, heard: rf.State, cache: rf.State | None
    ) -> tuple[rf.Tensor, rf.State]:
        attended, cache = self.self_attn(self.self_attn_layer_norm(x), axis, state=cache)
        x = x + attended
        return self.feed_forward(x + self.encoder_attn(self.encoder_attn_layer_norm(x), heard)), cache


class Decoder(rf.Module):
    def __init__(self) -> None:
        self.embed_tokens = rf.Embedding(vocab, width)
        self.embed_positions = rf.Embedding(positions, width)
        self.layers = rf.ModuleList(DecoderLayer() for _ in range(4))
        self.layer_norm = rf.LayerNorm(width, eps=1e-5)

    def __call__(
        self, tokens: rf.Tensor, position: rf.Tensor, axis: rf.Dim, heard: list[rf.State], caches: list[Any]
    ) -> tuple[rf.Tensor, list[rf.State]]:
        x = self.embed_tokens(tokens) + self.embed_positions(rf.set_sparse_dim(position, positions))
        following = []
        for layer, keys, earlier in zip(self.layers, heard, caches, strict=True):
            x, cache = layer(x, axis, keys, earlier)
            following.append(cache)
        return rf.matmul(self.layer_norm(x), self.embed_tokens.weight, reduce=width), following


class Whisper(rf.Module):
    def __init__(self) -> None:
        self.encoder = Encoder()
        self.decoder = Decoder()

    def listen(self, audio: rf.Tensor) -> dict[str, Any]:
        """The arguments of a search for the text of `audio`."""
        encoded = self.encoder(audio)
        heard = [layer.encoder_attn.transform_encoder(encoded, axis=frames) for layer in self.decoder.layers]
        start = rf.Dim(rf.convert_to_tensor(len(PROMPT) - 1), name="start")  # Dynamic, so that it can grow.
        position = rf.range_over_dim(start)
        forced = rf.Dim(len(PROMPT), name="forced")
        prompt = rf.convert_to_tensor(PROMPT, dims=[forced], dtype="int32", sparse_dim=vocab)
        prompt = rf.expand_dim(rf.gather(prompt, indices=position, axis=forced), batch)
        _, caches = self.decoder(prompt, position, start, heard, [None] * len(heard))

        def step(token: rf.Tensor, caches: list[rf.State]) -> tuple[rf.Tensor, list[rf.State]]:
            position = caches[0].accum_axis.get_size_tensor()
            logits, caches = self.decoder(token, position, rf.single_step_dim, heard, caches)
            return logits + rf.where(position < len(PROMPT), barring([*NEVER, SPACE, END]), barring(NEVER)), caches

        first = rf.full(dims=[batch], fill_value=PROMPT[-1], sparse_dim=vocab)
        return {"step": step, "first": first, "state": caches, "end": END, "max_steps": positions.size - len(PROMPT)}


def barring(tokens: Any) -> rf.Tensor:
    bias = np.where(np.isin(np.arange(vocab.size), tokens), -np.inf, 0)
    return rf.convert_to_tensor(bias, dims=[vocab], dtype="float32")


model = Whisper()
exported = dimc.export({"audio": dimc.Spec([batch, samples], "float32")}, model=model)


@exported
def transcribe(audio: rf.Tensor) -> dict[str, rf.Tensor]:
    return {"tokens": rf.search.greedy(**model.listen(audio))[0]}


@exported
def transcribe_beam(audio: rf.Tensor) -> dict[str, rf.Tensor]:
    """The best of five hypotheses, and its log-probability per token."""
    tokens, scores, _ = rf.search.beam_search(**model.listen(audio), beam=beam, length_exponent=1)
    return {"tokens": rf.gather(tokens, indices=0, axis=beam), "score": rf.gather(scores, indices=0, axis=beam)}


def fetch(name: str, source: str | None = None) -> Path:
    """A file of the model: `source` itself, from the folder `source`, or from Hugging Face."""
    if source:
        return Path(source) / name if Path(source).is_dir() else Path(source)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(REPOSITORY, name))


def load_weights(source: str | None) -> dict[str, np.ndarray]:
    """The checkpoint under this model's names. It stores a linear layer's weight as [out, in]."""
    weights = {}
    for name, array in safetensors.numpy.load_file(fetch("model.safetensors", source)).items():
        module, kind = name.removeprefix("model.").replace("out_proj", "proj").rsplit(".", 1)
        if kind == "weight" and "embed" not in module:
            kind, array = {1: ("scale", array), 2: ("weight", array.T), 3: ("filter", array)}[array.ndim]
        # Whisper was trained in float16. A decoding step waits for memory, so its weights go back to that, if they fit.
        half = array.astype(np.float16)
        weights[f"{module}.{kind}"] = half if module.startswith("decoder") and np.array_equal(half, array) else array
    # dimc's layers project to queries, keys and values at once, head by head. Whisper's keys have no bias.
    for layer in [name.removesuffix(".q_proj.bias") for name in weights if name.endswith(".q_proj.bias")]:
        weights[f"{layer}.k_proj.bias"] = np.zeros_like(weights[f"{layer}.q_proj.bias"])
        for joined in ["qkv"] if layer.endswith("self_attn") else ["q", "kv"]:
            for kind in ("weight", "bias"):
                parts = [np.split(weights.pop(f"{layer}.{part}_proj.{kind}"), heads.size, axis=-1) for part in joined]
                weights[f"{layer}.{joined}.{kind}"] = np.hstack(
                    [each for head in zip(*parts, strict=True) for each in head]
                )
    return weights


def read_wav(path: str) -> np.ndarray:
    """A PCM file of any rate and any number of channels, as one channel at 16 kHz."""
    with wave.open(path) as file:
        size = file.getsampwidth()
        channels = file.getnchannels()
        rate = file.getframerate()
        raw = np.frombuffer(file.readframes(file.getnframes()), np.uint8)
    raw = raw[: len(raw) - len(raw) % (size * channels)].reshape(-1, size)
    words = np.pad(raw ^ 128 if size == 1 else raw, [(0, 0), (4 - size, 0)])  # Only 8-bit samples are unsigned.
    audio = words.view("<i4").reshape(-1, channels).mean(axis=1) / 2**31
    count = round(len(audio) * RATE / rate)
    return np.fft.irfft(np.fft.rfft(audio), count) * RATE / rate if count and rate != RATE else audio


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Transcribe English speech, all files in one batch.")
    parser.add_argument("artifact", help="this file, compiled")
    parser.add_argument("files", nargs="+", help="WAV files of at most 30 s")
    parser.add_argument("--beam", action="store_true", help="use beam search")
    arguments = parser.parse_args()

    clips = []
    for path in arguments.files:
        try:
            clips.append(read_wav(path))
        except (OSError, EOFError, wave.Error) as error:
            sys.exit(f"error: cannot read {path} as a PCM WAV file: {error}")
        if len(clips[-1]) > window.size:
            sys.exit(f"error: {path} lasts {len(clips[-1]) / RATE:.1f} s, and Whisper hears at most 30 s")
    result = dimc.load(arguments.artifact)["transcribe_beam" if arguments.beam else "transcribe"](audio=clips)
    tokenizer = Tokenizer.from_file(str(fetch("tokenizer.json")))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1 on.
    for tokens in result.rows("tokens"):
        print(tokenizer.decode(tokens.tolist()).strip())


if __name__ == "__main__":
    main()
