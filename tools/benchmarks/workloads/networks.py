"""Whole networks without a loop."""

import runpy
from dataclasses import replace

import numpy as np

import dimc.frontend as rf
from benchmarks import encoders, resnet_model
from benchmarks.options import EXAMPLES
from benchmarks.timing import token_rows
from benchmarks.workloads.workload import Case, Scale, normal, random_weights


def conformer(scale: Scale) -> Case:
    example = runpy.run_path(str(EXAMPLES / "conformer.py"))
    encoder = example["model"].encoder
    encoder.layers = rf.Sequential([*encoder.layers][: scale.layers or scale.pick(12, 1)])
    seconds = np.linspace(0.3, 0.5, 2) if scale.is_small else np.linspace(2, 15, 32)
    audio = [normal(int(16000 * each)) for each in seconds]
    return Case(example["recognize"], {"audio": audio}, "log_probs", random_weights(example["model"]))


def encoder_sizes(scale: Scale) -> encoders.Sizes:
    sizes = encoders.SMALL if scale.is_small else encoders.MINILM
    return replace(sizes, layers=scale.layers or sizes.layers)


def adamw(scale: Scale) -> Case:
    sizes = encoder_sizes(scale)
    lengths = [9, 1, 20] if scale.is_small else np.random.default_rng(1).integers(16, 513, 64)
    return Case(encoders.export(sizes), {"ids": token_rows(lengths)}, "loss", sizes.weights())


def resnet(scale: Scale) -> Case:
    example = runpy.run_path(resnet_model.__file__)
    model = example["model"]
    blocks = scale.layers or scale.pick(6, 1)
    model.stages = rf.ModuleList(rf.ModuleList([*stage][:blocks]) for stage in model.stages)
    side = scale.pick(224, 32)
    images = normal(scale.pick(32, 1), 3, side, side)
    return Case(example["classify"], {"images": images}, "logits", random_weights(model))
