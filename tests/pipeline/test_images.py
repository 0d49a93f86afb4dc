"""Reading and preparing images."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

from dimc import DimcError
from dimc.pipeline.media import read_image
from dimc.support.images import ImageRecipe

pytestmark = pytest.mark.fast

GREY = np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4)
RGB = np.stack([GREY] * 3, -1)
PLAIN = ImageRecipe(None, None, 0, None, 1, [0, 0, 0], [1, 1, 1], False)


def turned():
    image = Image.fromarray(np.rot90(RGB))
    image.getexif()[ExifTags.Base.Orientation] = 6
    return image, {"exif": image.getexif()}


WAYS = {
    "grey": lambda: (Image.fromarray(GREY), {}),
    "16 bits": lambda: (Image.fromarray(GREY.astype(np.uint16) * 257), {}),
    "palette": lambda: (Image.fromarray(GREY).convert("P"), {"transparency": b"\xff\xfe"}),
    "alpha": lambda: (Image.fromarray(RGB).convert("RGBA"), {}),
    "turned": turned,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_file_gives_the_same_pixels_however_it_was_saved(tmp_path, way):
    image, options = WAYS[way]()
    image.save(tmp_path / "image.jpg", "PNG", **options)
    np.testing.assert_array_equal(read_image(tmp_path / "image.jpg"), RGB)


def test_bad_images_are_refused(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:2000])
    (tmp_path / "text.png").write_text("no image")
    for given, message in [
        (tmp_path / "cut.png", "truncated"),
        (tmp_path / "text.png", "is no image in one of the formats JPEG"),
        (tmp_path / "missing.png", "No such file"),
        (np.zeros((3, 8, 8), np.float32), r"not float32\[3, 8, 8\]"),
        (np.zeros((0, 8), np.uint8), "has no pixels"),
        (b"bytes", "not bytes"),
    ]:
        with pytest.raises(DimcError, match=message):
            read_image(given)
    with pytest.raises(DimcError, match="9000 by 1 pixels is too narrow"):
        replace(PLAIN, shortest_edge=256).pixels(Image.new("RGB", (9000, 1)))


def test_a_recipe():
    recipe = replace(PLAIN, shortest_edge=6, crop=(2, 4), scale=0.5, mean=[0, 10, 0], deviation=[1, 1, 2], is_bgr=True)
    middle = np.array([[100, 100, 120, 120]] * 2)
    np.testing.assert_array_equal(recipe.pixels(Image.fromarray(RGB)), [middle / 4, middle / 2 - 10, middle / 2])
