"""`dimc inspect`: describes an artifact."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.filesize import decimal

from dimc.cli import options
from dimc.format.caches import CacheInfo
from dimc.format.manifest import DimInfo, Manifest, Signature, public_functions
from dimc.runtime.artifact import open_artifact, weights_path


def inspect_command(
    artifact: options.Artifact,
    parameters: Annotated[bool, typer.Option("--parameters", help="List the parameters too.")] = False,
) -> None:
    """Show an artifact's target, weight size, functions and named shapes."""
    opened = open_artifact(artifact)
    manifest = opened.manifest
    trailer = opened.trailer
    print(f"target   {manifest.target.name} ({manifest.target.arch})")
    written_in = f"StableHLO {trailer.portable.version}" if trailer.portable else f"IREE {trailer.iree_version}"
    print(f"format   {trailer.format} ({written_in})")
    if manifest.precision:
        quantization = f", quantized to {manifest.quantization}" if manifest.quantization else ""
        print(f"mode     {manifest.precision}{quantization}")
    if manifest.mesh:
        print(f"mesh     {manifest.mesh}\nlayout   {manifest.layout or 'none'}")
    count = len(manifest.parameters)
    where = " on each rank" if manifest.mesh else ""
    where += f", from {weights_path(artifact).name}" if trailer.archive and trailer.archive.start is None else ""
    noun = "parameter" if count == 1 else "parameters"
    print(f"weights  {decimal(manifest.weight_bytes)} in {count} {noun}{where}")
    if parameters:
        for line in _parameters(manifest):
            print(f"  {line}")
    for signature in public_functions(manifest.functions):
        print(f"\n{signature.name}")
        rows = list(_rows(signature))
        for role, name, description in rows:
            print(f"  {role:6}  {name:{max(len(row[1]) for row in rows)}}  {description}")


def _rows(signature: Signature) -> Iterator[tuple[str, str, str]]:
    """The arguments and results in the order of the artifact's function, and then the dynamic dims."""
    sides = [("input", signature.arguments, signature.inputs), ("output", signature.results, signature.outputs)]
    for role, tensors, declared in sides:
        for position, tensor in enumerate(tensors):
            remark = " (lengths)" if position >= len(declared) else ""
            yield role, tensor.name, signature.describe(tensor) + remark
    yield from (("dim", dim.name, _kind(signature, dim)) for dim in signature.dims if dim.size is None)
    for description, count in Counter(map(_described, signature.caches)).items():
        yield "caches", str(count), description
    if signature.rows is not None:
        yield "rows", signature.dims[signature.rows].name, "independent, so calls can be merged"


def _described(cache: CacheInfo) -> str:
    kept = "" if cache.keep is None else f", of which the last {cache.keep} are kept"
    return f"{cache.dtype}{list(cache.frame)} for each " + (f"timestep{kept}" if cache.is_paged else "stream")


def _kind(signature: Signature, dim: DimInfo) -> str:
    kind = f"ragged over {', '.join(signature.dims[index].name for index in dim.over)}" if dim.over else "dynamic"
    return kind if dim.max is None else f"{kind}, at most {dim.max}"


def _parameters(manifest: Manifest) -> Iterator[str]:
    for each in manifest.parameters:
        axes = [f" over {manifest.mesh.names[cut.axis]}" if cut and manifest.mesh else "" for cut in each.cuts]
        dims = ", ".join(map("{}={}{}".format, each.dims, each.shape, axes))
        remarks = ", mutable" if each.mutable else ""
        if each.panels:
            remarks += f", in panels of {each.panels.width}"
            remarks += f", packed in {each.panels.bits} bits" if each.panels.bits else ""
        yield f"{each.name}  {each.dtype}[{dims}]{remarks}"
