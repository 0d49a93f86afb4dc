"""How an image becomes a model's pixels. A recipe's fields are a stored format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_RESIZED_PIXELS = 2**26


@dataclass(frozen=True)
class ImageRecipe:
    """How a checkpoint prepares its images.

    An image is resized to a `size` or else a `shortest_edge`, cropped about its centre, scaled and normalised.

    Sizes are a height and a width, and `resampling` is the number of one of Pillow's filters.
    """

    size: Sequence[int] | None
    shortest_edge: int | None
    resampling: int
    crop: Sequence[int] | None
    scale: float
    mean: Sequence[float]
    deviation: Sequence[float]
    is_bgr: bool

    def pixels(self, image: "Image") -> Array:
        """The [channels, height, width] of an RGB image."""
        if self.size:
            image = image.resize((self.size[1], self.size[0]), self.resampling)
        elif self.shortest_edge:
            width, height = (int(self.shortest_edge * each / min(image.size)) for each in image.size)
            if width * height > _MOST_RESIZED_PIXELS:
                raise DimcError(f"an image of {image.width} by {image.height} pixels is too narrow for this model")
            image = image.resize((width, height), self.resampling)
        if self.crop:
            top = (image.height - self.crop[0]) // 2
            left = (image.width - self.crop[1]) // 2
            image = image.crop((left, top, left + self.crop[1], top + self.crop[0]))
        planes = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        planes *= np.divide(self.scale, self.deviation, dtype=np.float32)[:, None, None]
        planes -= np.divide(self.mean, self.deviation, dtype=np.float32)[:, None, None]
        return planes[::-1] if self.is_bgr else planes
