"""Exports tiny random encoders of transformers for one example, and compares ragged batches with PyTorch row by row.

A name such as ORG/NAME is a real checkpoint for images, which is compiled for the CPU and called through `Pipeline`.
"""

import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import dimc

TOLERANCE = 1e-4
CHECKPOINTS = ["google/vit-base-patch16-224", "facebook/dinov2-small", "microsoft/resnet-50"]


@dataclass(frozen=True)
class Inputs:
    """The first shape is the example's. The axes along which the shapes differ are dynamic."""

    name: str
    draw: Callable[[Sequence[int]], torch.Tensor]
    shapes: Sequence[Sequence[int]]


TEXT = Inputs("input_ids", lambda shape: torch.randint(2, 30, shape), [(1, 9), (1, 4), (1, 13)])
SQUARES = Inputs("pixel_values", torch.randn, [(1, 3, 32, 32)] * 2)
IMAGES = Inputs("pixel_values", torch.randn, [(1, 3, 64, 48), (1, 3, 41, 70), (1, 3, 50, 50)])
AUDIO = Inputs("input_values", torch.randn, [(1, 400), (1, 233), (1, 601)])

SMALL = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "pad_token_id": 1}
SMALL |= {"num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = SMALL | {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
WAVES = SMALL | {"conv_dim": [8, 8], "conv_kernel": [10, 3], "conv_stride": [5, 4]}
WAVES |= {"num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 2}
PLAIN = """
    Bert Camembert CLIPText Data2VecText Deberta Ernie LayoutLM MegatronBert MPNet Roberta RoFormer Splinter XLMRoberta
"""
MODELS: dict[str, tuple[Inputs, dict[str, Any]]] = {
    **dict.fromkeys(PLAIN.split(), (TEXT, SMALL)),
    **dict.fromkeys(["Albert", "Electra"], (TEXT, SMALL | {"embedding_size": 8})),
    "ConvBert": (TEXT, SMALL | {"embedding_size": 16}),
    "DebertaV2": (TEXT, SMALL | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}),
    "DistilBert": (TEXT, {"vocab_size": 40, "dim": 16, "hidden_dim": 24, "n_layers": 1, "n_heads": 2}),
    "Esm": (TEXT, SMALL | {"position_embedding_type": "rotary"}),
    "MobileBert": (TEXT, SMALL | {"embedding_size": 8, "intra_bottleneck_size": 8}),
    "ModernBert": (TEXT, SMALL | {"num_hidden_layers": 2, "local_attention": 4}),
    "RemBert": (TEXT, SMALL | {"input_embedding_size": 8}),
    "SqueezeBert": (TEXT, SMALL | {"embedding_size": 16, "q_groups": 2, "k_groups": 2, "v_groups": 2}),
    "T5Encoder": (TEXT, {"vocab_size": 40, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}),
    **dict.fromkeys(["Beit", "CLIPVision", "DeiT", "Dinov2", "SiglipVision", "ViT"], (SQUARES, PATCHES)),
    "Swin": (
        SQUARES,
        {"image_size": 32, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    ),
    "ConvNext": (IMAGES, STAGES | {"num_stages": 2}),
    "RegNet": (IMAGES, STAGES | {"embedding_size": 8, "groups_width": 4}),
    "ResNet": (IMAGES, STAGES | {"embedding_size": 8}),
    "Segformer": (IMAGES, STAGES | {"num_encoder_blocks": 2, "sr_ratios": [2, 1], "num_attention_heads": [1, 2]}),
    **dict.fromkeys(["Hubert", "Wav2Vec2", "WavLM"], (AUDIO, WAVES)),
}


@torch.no_grad()
def distance(name: str) -> float:
    """The largest difference in the model's first output, as a share of that output's largest value or of 1."""
    inputs, options = MODELS[name]
    torch.manual_seed(0)
    kind = getattr(transformers, f"{name}Model")
    model = kind(kind.config_class(**options)).eval()
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    rows = [*map(inputs.draw, inputs.shapes)]
    dynamic = dict.fromkeys(np.flatnonzero(np.ptp(inputs.shapes, axis=0)).tolist(), torch.export.Dim.DYNAMIC)
    program = torch.export.export(model, (), {inputs.name: rows[0]}, dynamic_shapes={inputs.name: dynamic})
    result = dimc.interpret(program).forward(**{inputs.name: [each[0].numpy() for each in rows]})
    pairs = zip(result.rows(next(iter(result))), (model(each)[0][0].numpy() for each in rows), strict=True)
    return max(np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1) for ours, theirs in pairs)


@torch.no_grad()
def checkpoint_distance(name: str) -> float:
    """The same for the logits, or else the embeddings, of smooth random images of several sizes."""
    noise = np.random.default_rng(0).integers(0, 256, (3, 12, 12, 3), np.uint8)
    sizes = [(640, 480), (301, 517), (150, 160)]
    images = [Image.fromarray(each).resize(size) for each, size in zip(noise, sizes, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        dimc.compile(f"hf:{name}").save(f"{folder}/model.vmfb")
        pipeline = dimc.Pipeline(f"{folder}/model.vmfb")
        classifies = "classify" in pipeline.tasks
        ours = (
            [[*each["logits"].values()] for each in pipeline.classify(images)] if classifies else pipeline.embed(images)
        )
    kind = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    model = kind.from_pretrained(name, use_kernels=False)
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    results = (model(**processor(each, return_tensors="pt")) for each in images)
    theirs = torch.cat([each["logits" if classifies else "pooler_output"] for each in results]).numpy()
    return np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1)


def main() -> None:
    transformers.logging.set_verbosity_error()
    failed = []
    for name in sys.argv[1:] or [*MODELS, *CHECKPOINTS]:
        try:
            found = checkpoint_distance(name) if "/" in name else distance(name)
            print(f"{name}: {found:.1e}", flush=True)
        except dimc.DimcError as error:
            found = np.inf
            print(f"{name}: {error}", flush=True)
        failed += [] if found < TOLERANCE else [name]
    sys.exit(f"error: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
