"""Runs of the kernels in hopper.ptx, which a test makes either in its own process or, with a flaw, in another."""

import numpy as np

from tests.cudasim.support import HOPPER
from tests.support.cuda_driver import call, launch, open_stream, tensor_map


def ones(flaw):
    return launch(HOPPER, "ones", 1, 128, np.zeros(128, np.int32), flaw).tolist()


def handed(flaw):
    return launch(HOPPER, "handed", 1, 96, np.zeros(1, np.int32), flaw).tolist()


def boxed(flaw, is_dependent=False):
    words = np.arange(64, dtype=np.int32).reshape(2, 32)
    with open_stream() as stream:
        source, target = stream.upload(words), stream.upload(words)
        arguments = tensor_map(source, words, [2, 32]), target, flaw
        stream.launch(stream.load(HOPPER, "boxed"), 1, 64, *arguments, is_dependent=is_dependent)
        return stream.download(target, words).ravel().tolist()


def chain(*steps, is_captured=True, is_dependent=True):
    """Each step is the target, the source and the flaw of an increment, on 4 cells of one allocation.

    A copy first sets cell 0 to 10, and the others start as 0. Returns the cells.
    """
    cells = np.zeros((4, 4), np.int32)
    with open_stream() as stream:
        increment = stream.load(HOPPER, "increment")
        base = stream.upload(cells)
        first = stream.pinned(1, np.int32)
        first[0] = 10

        def work():
            call("cuMemcpyHtoDAsync", base, first.ctypes.data, 4, stream.handle)
            for target, source, flaw in steps:
                stream.launch(increment, 1, 1, base + 16 * target, base + 16 * source, flaw, is_dependent=is_dependent)

        if is_captured:
            stream.replay(stream.capture(work))
        else:
            work()
        return stream.download(base, cells)[:, 0].tolist()
