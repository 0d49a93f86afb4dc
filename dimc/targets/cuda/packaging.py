"""Joins the host's code and the kernels of a CUDA build into its launch plan."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from dimc.format.buckets import Convention
from dimc.format.launch_plan import KernelVariant, KernelVariants, LaunchPlan
from dimc.targets.gpu.variants import CompiledKernels


def launch_plan(
    host_code: Mapping[str, Any], ptx: Sequence[str], own: CompiledKernels, conventions: Mapping[str, Convention]
) -> LaunchPlan:
    """Build the launch plan.

    `ptx` are the modules that IREE holds. Any kernel that is not among dimc's `own` is in one of them.
    """
    images = dict(own.images)
    kernels = {}
    homes = {entry: text for text in ptx for entry in re.findall(r"\.entry (\S+?)\(", text)}
    files: dict[str, list[str]] = {}
    for name, launch in host_code["kernels"].items():
        entry = re.sub(r"\W", "_", name, flags=re.ASCII)
        if name not in own.variants and homes[entry] not in files:
            forms = own.forms(homes[entry].rstrip("\0"))
            files[homes[entry]] = [f"iree_{len(files)}.{suffix}" for suffix in forms]
            images |= zip(files[homes[entry]], forms.values(), strict=True)
        kernels[name] = own.variants.get(name) or KernelVariants([KernelVariant(entry, files[homes[entry]], **launch)])
    return LaunchPlan.of_host_code(host_code, kernels, conventions, images)
