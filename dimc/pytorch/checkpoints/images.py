"""The functions of an imported model that takes images, and how those are prepared."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.frontend.exports.declaration import Spec
from dimc.pytorch.checkpoints.network import Functions, ImportedNetwork, Outputs
from dimc.pytorch.checkpoints.pooling import pooled_functions, pooled_outputs
from dimc.support.images import ImageRecipe

_PROBES = [(251, 397), (430, 203)]  # Heights and widths.
_CONVNEXT_WARPS_FROM = 384


def functions(network: ImportedNetwork) -> Functions:
    """Import an image model's functions, with a recipe for its inputs if that matches its processor on some probes."""
    processor = transformers.AutoImageProcessor.from_pretrained(
        network.config.folder, backend="pil", trust_remote_code=False
    )
    probes = [Image.fromarray(np.random.default_rng(0).integers(0, 256, (*each, 3), np.uint8)) for each in _PROBES]
    prepared = [np.asarray(processor(images=each)["pixel_values"][0], np.float32) for each in probes]
    if prepared[0].ndim != 3:
        raise DimcError(f"its {type(processor).__name__} does not give images as [channels, height, width]")
    ragged = [] if prepared[0].shape == prepared[1].shape else [2, 3]

    def call(pixel_values: torch.Tensor) -> Outputs:
        if hasattr(network.module, "get_image_features"):
            return {"embedding": network.module.get_image_features(pixel_values, return_dict=True).pooler_output}
        return pooled_outputs(network, pixel_values=pixel_values)

    program = network.traced(call, {"pixel_values": torch.tensor(prepared[0][None])}, {"pixel_values": ragged})
    batch = rf.Dim(name="batch")
    dims = [
        rf.Dim(name=name, over=batch) if at in ragged else rf.Dim(size, name=name)
        for at, (name, size) in enumerate(zip(("channels", "height", "width"), prepared[0].shape, strict=True), 1)
    ]
    spec = Spec([batch, *dims], "float32")
    exports, settings = pooled_functions(network, "images", "pixels", spec, lambda x: program(pixel_values=x))
    # A processor may have steps of its own, so a recipe counts only if it gives the same pixels.
    recipe = _recipe(processor)
    pairs = zip(map(recipe.pixels, probes), prepared, strict=True)
    if all(ours.shape == theirs.shape and np.allclose(ours, theirs, atol=1e-4) for ours, theirs in pairs):
        return exports, settings | {"images": asdict(recipe)}
    return exports, settings | {"unprepared": type(processor).__name__.removesuffix("Pil")}


def _recipe(processor: Any) -> ImageRecipe:
    """Read from a processor how it resizes, crops and normalises."""

    def option(flag: str, name: str, otherwise: Any) -> Any:
        return getattr(processor, name) if getattr(processor, flag, False) else otherwise

    size = dict(option("do_resize", "size", {}))
    shortest = size.get("shortest_edge")
    exact = _height_and_width(size)
    crop = _height_and_width(dict(option("do_center_crop", "crop_size", {})))
    if shortest and getattr(processor, "crop_pct", None):
        if shortest < _CONVNEXT_WARPS_FROM:
            crop = (shortest, shortest)
            shortest = int(shortest / processor.crop_pct)
        else:
            exact = (shortest, shortest)
    mean, deviation = (option("do_normalize", *each) for each in (("image_mean", 0), ("image_std", 1)))
    return ImageRecipe(
        size=exact,
        shortest_edge=shortest,
        resampling=int(option("do_resize", "resample", 0)),
        crop=crop,
        scale=option("do_rescale", "rescale_factor", 1.0),
        mean=np.broadcast_to(mean, 3).tolist(),
        deviation=np.broadcast_to(deviation, 3).tolist(),
        is_bgr=bool(getattr(processor, "do_flip_channel_order", False)),
    )


def _height_and_width(size: dict[str, Any]) -> tuple[int, int] | None:
    return (size["height"], size["width"]) if size.get("height") else None
