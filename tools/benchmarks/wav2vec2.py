"""wav2vec2-base on clips of different lengths, beside PyTorch. That takes one clip at a time, since padding would
change this model's results."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import dimc
from benchmarks.options import Options
from benchmarks.timing import median_milliseconds, report, report_memory
from benchmarks.whisper import RATE, SENTENCES, speech

REPOSITORY = "facebook/wav2vec2-base-960h"
PEER = f"PyTorch {torch.__version__}, clip by clip"
TOLERANCE = 1e-2  # Logits reach 30, and 12 layers amplify rounding.

Logits = Callable[[], Sequence[np.ndarray]]


def theirs(threads: int, clips: list[np.ndarray]) -> Logits:
    torch.set_num_threads(threads)
    extractor = transformers.Wav2Vec2FeatureExtractor.from_pretrained(REPOSITORY)
    peer = transformers.Wav2Vec2ForCTC.from_pretrained(REPOSITORY).eval()
    inputs = [extractor(clip, sampling_rate=RATE, return_tensors="pt").input_values for clip in clips]
    return torch.inference_mode()(lambda: [peer(each).logits[0].numpy() for each in inputs])


def ours(artifact: Path, threads: int, clips: list[np.ndarray]) -> Logits:
    model = dimc.load(artifact, threads=threads)
    return lambda: model.transcribe(audio=clips).rows("logits")


def time(options: Options) -> None:
    clips = [speech(SENTENCES[number]) for number in (0, 1, 3)]
    sides = {
        PEER: partial(theirs, options.threads, clips),
        "dimc": partial(ours, options.built(f"hf:{REPOSITORY}"), options.threads, clips),
    }
    report_memory(sides)
    calls = [prepare() for prepare in sides.values()]
    distance = max(np.abs(got - expected).max() for got, expected in zip(calls[1](), calls[0](), strict=True))
    print(f"logits at most {distance:.1e} apart")
    if not distance < TOLERANCE:
        sys.exit("error: the logits differ")
    seconds = ", ".join(f"{len(clip) / RATE:.1f}" for clip in clips)
    report([PEER], {f"clips of {seconds} s": median_milliseconds(calls, options.rounds or 5)})
