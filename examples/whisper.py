"""Whisper-tiny, from a waveform to the tokens of its English text in one call.

    dimc compile examples/whisper.py -o whisper.vmfb
    python examples/whisper.py whisper.vmfb speech.wav

The weights come from Hugging Face, unless --weights names a folder or file that holds them. The network and its rules
for decoding are those of the model family, which `dimc compile hf:openai/whisper-tiny` builds for every language.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import dimc
import dimc.frontend as rf
from dimc.models.config import Config
from dimc.models.families import whisper
from dimc.models.families.whisper.decoding import Transcriber

REPOSITORY = "openai/whisper-tiny"
RATE = 16000
ENGLISH = 50259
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

config = Config.of(
    vocab_size=51865,
    d_model=384,
    max_source_positions=1500,
    max_target_positions=448,
    encoder_layers=4,
    encoder_attention_heads=6,
    encoder_ffn_dim=1536,
    decoder_layers=4,
    decoder_attention_heads=6,
    decoder_ffn_dim=1536,
    decoder_start_token_id=50258,
    eos_token_id=END,
    no_timestamps_token_id=50363,
    lang_to_id={"<|en|>": ENGLISH},
    task_to_id={"transcribe": 50359, "translate": 50358},
    suppress_tokens=NEVER.tolist(),
    begin_suppress_tokens=[SPACE, END],
)
pretrained = whisper.build(config)
model = pretrained.model
window = model.features.window
batch = rf.Dim(name="batch")
samples = rf.Dim(name="samples", over=batch, max=window.size)
beam = rf.Dim(5, name="beam")
transcriber = Transcriber(config, model, batch, samples)
exported = dimc.export({"audio": dimc.Spec([batch, samples], "float32")}, model=model)


def listen(audio: rf.Tensor) -> dict[str, Any]:
    """The arguments of a search for the English text of `audio`."""
    return transcriber.search(audio, rf.full(dims=[batch], fill_value=ENGLISH), translate=False, timestamps=False)[0]


@exported
def transcribe(audio: rf.Tensor) -> dict[str, rf.Tensor]:
    return {"tokens": rf.search.greedy(**listen(audio))[0]}


@exported
def transcribe_beam(audio: rf.Tensor) -> dict[str, rf.Tensor]:
    """The best of five hypotheses, and its log-probability per token."""
    tokens, scores, _ = rf.search.beam_search(**listen(audio), beam=beam, length_exponent=1)
    return {"tokens": rf.gather(tokens, indices=0, axis=beam), "score": rf.gather(scores, indices=0, axis=beam)}


def fetch(name: str, source: str | None = None) -> Path:
    """A file of the model: `source` itself, from the folder `source`, or from Hugging Face."""
    if source:
        return Path(source) / name if Path(source).is_dir() else Path(source)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(REPOSITORY, name))


def load_weights(source: str | None) -> dict[str, np.ndarray]:
    return pretrained.weights(safetensors.numpy.load_file(fetch("model.safetensors", source)))


def read_audio(path: str) -> np.ndarray:
    """Read a file of any rate and any number of channels, as one channel at 16 kHz."""
    import soundfile

    channels, rate = soundfile.read(path, always_2d=True)
    audio = channels.mean(axis=1)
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
            clips.append(read_audio(path))
        except RuntimeError as error:
            sys.exit(f"error: cannot read {path}: {error}")
        if len(clips[-1]) > window.size:
            sys.exit(f"error: {path} lasts {len(clips[-1]) / RATE:.1f} s, and Whisper hears at most 30 s")
    result = dimc.load(arguments.artifact)["transcribe_beam" if arguments.beam else "transcribe"](audio=clips)
    tokenizer = Tokenizer.from_file(str(fetch("tokenizer.json")))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1 on.
    for tokens in result.rows("tokens"):
        print(tokenizer.decode(tokens.tolist()).strip())


if __name__ == "__main__":
    main()
