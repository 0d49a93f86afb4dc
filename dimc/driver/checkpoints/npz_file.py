"""Opens an .npz file as lazy weights, each of which is a member of it."""

import zipfile
from functools import partial
from pathlib import Path

import numpy as np

from dimc.format.dtypes import Array
from dimc.runtime.checking.array_files import reading
from dimc.support.lazy_weights import LazyWeight


def open_npz(path: Path) -> dict[str, LazyWeight]:
    """Open an `.npz` file as lazy weights.

    The file stays open while any of its weights lives. A member's checksum shows if it has changed meanwhile.
    """

    def load(name: str) -> Array:
        with reading(path, "an .npz file"), archive.open(name) as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    def weight(name: str) -> LazyWeight:
        with archive.open(name) as member:
            is_first = np.lib.format.read_magic(member) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
            shape, _, dtype = read_header(member)
        if dtype.hasobject:
            raise ValueError(f"{name} holds pickled objects")
        return LazyWeight(shape, dtype, partial(load, name))

    with reading(path, "an .npz file"):
        archive = zipfile.ZipFile(path)
        return {name.removesuffix(".npy"): weight(name) for name in archive.namelist()}
