"""Winograd's F(4x4, 3x3) for convolutions of images, which takes 36 products where a direct one takes 144.

An image's results are cut into patches of 4 by 4, each of which reads 6 by 6 frames. One kernel transforms those frames
into 36 points. A second multiplies each point's channels by the filter's for that point, and transforms the sums back.
It transforms the filter as it goes, so that weights are stored as for any other layer.

A frame is a pixel with its channels, and a point is one element of a transformed patch. The two kernels, with their
layouts and loops, are in `inputs.py` and `products.py`.
"""

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.cpu.kernels import linear
from dimc.targets.cpu.kernels.winograd.inputs import transformed_inputs
from dimc.targets.cpu.kernels.winograd.patches import Convolution
from dimc.targets.cpu.kernels.winograd.products import multiplied
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.lowering.functions import Lowering


def lower(machine: Machine, low: Lowering, op: ops.FusedLinear, value: Value) -> SsaTensor:
    """Lower a layer by Winograd's method if it is a convolution that suits that, and else by the linear kernel."""
    if convolution := Convolution.of(machine, low, op, value):
        return multiplied(convolution, transformed_inputs(convolution))
    return linear.lower(machine, low, op, value)
