"""Transforms the frames of a convolution's patches into points.

The result is [K block, point, patch, channel of the block], which is the order in which the products read it.

for each patch of the worker's share: look up its 6 by 6 frames
    for each vector of channels: transform them along both axes, and store the 36 points
"""

from itertools import product

from dimc.ir.dims import DimExpr
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear.left_factor import LeftFactor
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.kernels.winograd import transforms
from dimc.targets.cpu.kernels.winograd.patches import Convolution, Patch
from dimc.targets.cpu.kernels.winograd.transforms import POINTS, TAPS
from dimc.targets.iree.lowering.work import Amount

_FEWEST_CHANNELS = 512  # The least work that repays another worker or share, in patches times channels.


def transformed_inputs(convolution: Convolution) -> SsaTensor:
    kernel = Kernel(convolution.low, convolution.machine, "winograd_inputs")
    inputs = LeftFactor.of_windows(kernel, convolution.op, convolution.windows, None)
    k_block = convolution.k_block
    count = convolution.patch_count
    dims = [*map(DimExpr, (convolution.channels // k_block, POINTS**2)), kernel.low.code.new_dim(count)]
    out = kernel.output([*dims, DimExpr(k_block)])
    point_stride = kernel.size(count) * k_block
    fewest = -(-_FEWEST_CHANNELS // convolution.channels)
    share = share_of(kernel, count, fewest, fewest)
    with kernel.loop(share.start, share.stop) as number:
        frames = _frames(kernel, inputs, convolution.patch(kernel, number))
        with kernel.loop(0, convolution.channels, convolution.machine.lanes) as channel:
            place = out + channel // k_block * POINTS**2 * point_stride + number * k_block + channel % k_block
            points = transforms.along_both_axes(transforms.of_inputs, lambda *at: (frames[at] + channel).vector())
            for point in (point for row in points for point in row):
                place.set_vector(point)
                place += point_stride
    return kernel.dispatch([share.workgroups], Amount(0, []))


def _frames(kernel: Kernel, inputs: LeftFactor, patch: Patch) -> dict[tuple[int, ...], Memory]:
    """Look up a patch's 6 by 6 frames in the convolution's indirection table, each as a tap of one of its results.

    A patch at the image's edge may have fewer results. The frames that none of them reads are zeros.
    """

    def find(down: int, across: int) -> Memory:
        place_down = (patch.height - 1).min(down)
        place_across = (patch.width - 1).min(across)
        tap_down = kernel.index(down) - place_down
        tap_across = kernel.index(across) - place_across
        is_inside = tap_down.compare("lt", TAPS) & tap_across.compare("lt", TAPS)
        tap = is_inside.select(tap_down * TAPS + tap_across, 0)
        return inputs.start_of_frame(is_inside.select(inputs.frame(patch.row(place_down, place_across), tap), -1))

    return {at: find(*at) for at in product(range(POINTS), repeat=2)}
