"""ResNet-50 beside ONNX Runtime. Both take images of any size."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import dimc
from benchmarks import resnet_model
from benchmarks.onnx_peers import ONNX_RUNTIME, onnx_runtime
from benchmarks.options import Options
from benchmarks.timing import median_milliseconds, report

SHAPES = [(2, 333, 250), (1, 224, 224)]
TOLERANCE = 1e-3


def exported(folder: Path) -> Path:
    if not (path := folder / "resnet.onnx").exists():
        model = transformers.ResNetForImageClassification.from_pretrained(resnet_model.REPOSITORY, return_dict=False)
        axes = {"images": {0: "batch", 2: "height", 3: "width"}}
        example = (torch.ones(2, 3, 224, 224),)
        torch.onnx.export(model.eval(), example, path, input_names=["images"], dynamic_axes=axes, dynamo=False)
    return path


def time(options: Options) -> None:
    model = dimc.load(options.example(Path(resnet_model.__file__)), threads=options.threads)
    peer = onnx_runtime(exported(options.folder), options.threads)

    def timed(count: int, height: int, width: int) -> list[float]:
        images = np.random.default_rng(0).standard_normal((count, 3, height, width), np.float32)
        calls = [lambda: peer({"images": images}), lambda: model.classify(images=images)["logits"]]
        distance = np.abs(calls[1]() - calls[0]()).max()
        print(f"logits at most {distance:.1e} apart")
        if not distance < TOLERANCE:
            sys.exit("error: the logits differ")
        return median_milliseconds(calls, options.rounds or 9)

    report([ONNX_RUNTIME], {"x".join(map(str, shape)): timed(*shape) for shape in SHAPES})
