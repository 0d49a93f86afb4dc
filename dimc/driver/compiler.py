"""`dimc.compile`: trace a model, and build its artifact."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from dimc.driver.bucket_build import VulkanBuild
from dimc.driver.build import Build
from dimc.driver.cuda_build import CudaBuild
from dimc.driver.iree_build import IreeBuild
from dimc.driver.layouts import LayoutRequest
from dimc.driver.packaging import new_files
from dimc.driver.signatures import trace_program
from dimc.driver.source import Exports, Source, open_source, written_for
from dimc.driver.weights import Weights, resolve_weights
from dimc.driver.xla_build import XlaBuild
from dimc.format.dtypes import Array
from dimc.ir import ops
from dimc.ir.ops.contraction import require_precision
from dimc.passes.streams import prepare_streams
from dimc.runtime.artifact import StrPath
from dimc.support.lazy_weights import Weight
from dimc.support.logs import logged
from dimc.targets import find_target
from dimc.targets.target import Target

_BUILDS: dict[str, type[Build]] = {"cuda": CudaBuild, "vulkan": VulkanBuild, "xla": XlaBuild}

_log = logging.getLogger(__name__)


def trace_build(
    exports: Exports,
    target: Target,
    weights: Weights,
    report: Callable[[str], None],
    request: LayoutRequest | None = None,
    external_weights: bool = False,
    precision: str = "float32",
) -> Build:
    """Trace the exports, find their weights, and return the target's build, which is yet to be compiled."""
    require_precision(precision)
    report("tracing")

    def read_weights(source: Source) -> dict[str, Weight]:
        report("reading weights")
        with logged(_log, "reading the weights"):
            return resolve_weights(source, weights)

    with open_source(exports) as source:
        # Only a checkpoint's weights tell whether its head is tied.
        values = read_weights(source) if source.is_checkpoint else None
        with logged(_log, "tracing"):
            program, signatures = trace_program(source, precision)
            samples = ops.Sample in target.kernels
            program, signatures = prepare_streams(program, signatures, narrows=target.has_halves, samples=samples)
        layout = request.resolve(program) if request else None
        values = read_weights(source) if values is None else values
    is_of_file = isinstance(exports, str | os.PathLike)
    kind = _BUILDS.get(target.info.name, IreeBuild)
    build = kind(target, program, signatures, values, report, layout, external_weights, precision)
    return replace(build, is_of_file=is_of_file, assets=source.assets)


def _snapshot(weight: Weight) -> Array:
    """Copy a weight, unless its array is read-only, as one in a mapped file is."""
    array = np.asarray(weight)
    return np.copy(array) if array is weight and array.flags.writeable else array


class Artifact:
    """A compiled model that is ready to be saved, as `dimc.compile` returns it."""

    def __init__(self, build: Build) -> None:
        build.compile()
        self._build = build

    def save(self, path: StrPath) -> None:
        """Write the `.vmfb`, and any `.irpa` beside it. If that fails, older files stay whole.

        This is when a file of weights is read, so nothing may have written into it since `compile`.
        """
        with new_files(path, self._build.external_weights) as files:
            self._build.write(*files)

    def text(self, stage: str) -> str:
        """The program after any quantizing and sharding ("dim"), as given to IREE ("iree"), or as PTX ("ptx").

        "stablehlo" is the pure StableHLO of an xla build, and for any other another name for "iree". "sm_90a" is the
        PTX of the kernels that a CUDA build has for Hopper alone.
        """
        return self._build.text(stage)


def compile(
    exports: Exports,
    *,
    target: str = "cpu",
    arch: str | None = None,
    weights: Weights = None,
    external_weights: bool = False,
    quantize: str | None = None,
    precision: str = "float32",
    mesh: str | None = None,
    layout: str | None = None,
    sizes: Mapping[str, int] | None = None,
    memory_limit: int | str | None = None,
    cache: bool = True,
    from_: str | None = None,
) -> Artifact:
    """Compile an export, a list of exports, all the exports of a model file, or a checkpoint into one artifact.

    A checkpoint is `hf:ORG/NAME[@REVISION]`, or a folder with a config.json. A program of `torch.export`, or its
    .pt2 file, becomes the function `forward`.
    With `from_="returnn"`, the file is a RETURNN config.

    `precision` is the type to which the float32 operands of contractions and attention are rounded.
    `quantize` is "int8" (the weights alone), "w8a8" (their inputs too), "int4" or "fp8" (weights and inputs).
    `sizes` and `memory_limit` guide `layout="auto"`. Without `cache`, IREE compiles anew and nothing is kept.
    """
    exports = written_for(from_, exports, weights)
    request = LayoutRequest.parse(mesh, layout, sizes or {}, memory_limit)
    build = trace_build(
        exports, find_target(target, arch), weights, lambda _: None, request, external_weights, precision
    )
    if isinstance(weights, Mapping):  # Its owner may change the arrays before the artifact is saved.
        build = replace(build, weights={name: _snapshot(each) for name, each in build.weights.items()})
    return Artifact(replace(build, use_cache=cache).quantized(quantize))
