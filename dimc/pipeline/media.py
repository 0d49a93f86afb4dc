"""Embeds and labels images and audio."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.pipeline.audio import waveform
from dimc.runtime.calls.result import Result
from dimc.support.extras import require_extra
from dimc.support.images import ImageRecipe
from dimc.support.progress import progress

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow hands some other formats to programs outside it.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
# The name of each medium's input, and how many of its numbers cost about as much as a token of text.
MEDIA = {"images": ("pixels", 384), "audio": ("audio", 64)}


def is_one_item(given: Any, medium: str) -> bool:
    """Whether this is one file, image or clip, and not several."""
    if isinstance(given, np.ndarray):
        return medium == "audio" or given.ndim < 4
    is_samples = isinstance(given, list) and bool(given) and isinstance(given[0], Real)
    return is_samples or isinstance(given, str | os.PathLike)


def map_media(
    function: Callable[..., Result],
    output: str,
    medium: str,
    items: Sequence[Any],
    settings: Mapping[str, Any],
    budget: int,
    sampling_rate: int | None,
) -> list[Array]:
    """Return that output's row for each item. Only one call's inputs are in memory at a time."""
    if "unprepared" in settings:
        raise DimcError(
            f"dimc cannot prepare {medium} as this checkpoint's {settings['unprepared']} does; "
            "prepare them with transformers, and call the model through dimc.load"
        )
    name, per_token = MEDIA[medium]
    if medium == "images":
        arrays = map(ImageRecipe(**settings["images"]).pixels, map(read_image, items))
    else:
        arrays = (waveform(each, sampling_rate, settings["sampling_rate"]) for each in items)  # type: ignore[assignment]
    rows: list[Array] = []
    with progress(len(items), "item") as bar:
        for group in _groups(arrays, budget * per_token):
            rows += [*function(**{name: group})[output].copy()]  # A view may keep the call's other results alive.
            bar.update(len(group))
    return rows


def _groups(arrays: Iterator[Array], most: int) -> Iterator[list[Array]]:
    group: list[Array] = []
    for array in arrays:
        if group and (len(group) + 1) * max(each.size for each in (*group, array)) > most:
            yield group
            group = []
        group.append(array)
    if group:
        yield group


def read_image(given: Any) -> "Image":
    """A file, an image of Pillow's or an array of bytes, as an upright RGB image."""
    require_extra("images", "PIL")
    from PIL import Image, UnidentifiedImageError

    if isinstance(given, Image.Image):
        return _as_rgb(given, "an image")
    if isinstance(given, np.ndarray):
        if given.dtype != np.uint8 or given.ndim < 2 or given.shape[2:] not in ((), (3,), (4,)):
            shown = f"{given.dtype}{list(given.shape)}"
            raise DimcError(f"an image's array is uint8[height, width] or uint8[height, width, 3 or 4], not {shown}")
        return _as_rgb(Image.fromarray(given), "an image")
    if not isinstance(given, str | os.PathLike):
        raise DimcError(f"an image is a file, an image of Pillow's or an array, not {type(given).__name__}")
    try:
        with Image.open(given, formats=_FORMATS) as image:
            return _as_rgb(image, os.fspath(given))
    except UnidentifiedImageError:
        raise DimcError(f"{given} is no image in one of the formats {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DimcError(f"cannot read {given}: {getattr(error, 'strerror', None) or error}") from None


def _as_rgb(image: "Image", name: str) -> "Image":
    from PIL import Image, ImageOps

    if not min(image.size):
        raise DimcError(f"{name} has no pixels")
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I;16"):  # Pillow would clip its values.
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    elif upright.mode in ("I", "F"):
        raise DimcError(f"{name} has pixels of 32 bits, whose range is not known; save it with 8 or 16")
    return (upright.convert("RGBA") if upright.has_transparency_data else upright).convert("RGB")
