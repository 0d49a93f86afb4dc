"""The CPU target: StableHLO, plus a generated kernel for each fused op."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from dimc.errors import DimcError
from dimc.format.manifest import TargetInfo
from dimc.ir import ops
from dimc.ir.graph import Op
from dimc.ir.program import Program
from dimc.support.host import AMX, cpu_features, is_intel
from dimc.support.lazy_weights import Weight
from dimc.targets.common.storage import Storage
from dimc.targets.cpu.kernels import cache_write, depthwise, gather, matmul, pointwise, sort
from dimc.targets.cpu.kernels.linear.right_factor import panel_rules
from dimc.targets.cpu.kernels.table import kernels_for
from dimc.targets.cpu.machine import AVX2, AVX512, NEON, SSE, Machine
from dimc.targets.iree.kernels.table import Kernels, rules_of
from dimc.targets.iree.lowering.functions import LoweringRule, ModuleBuilder
from dimc.targets.iree.rules import RULES
from dimc.targets.iree.workarounds import CpuCode
from dimc.targets.target import Target

_V2 = ("x86_64", "SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT")
_V3 = (*_V2, "AVX", "F16C", "FMA3", "AVX2")
_V4 = (*_V3, "AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ")
# Each arch has LLVM's name for the CPU, the features that it needs, and its vector unit. The most capable is first.
_ARCHS = {
    "x86-64-v4": ("x86-64-v4", _V4, AVX512),
    "x86-64-v3": ("x86-64-v3", _V3, AVX2),
    "x86-64-v2": ("x86-64-v2", _V2, SSE),
    "aarch64": ("generic", ("aarch64",), NEON),
}
# The extensions that may follow an arch after a plus, each with the CPU feature that is checked on loading.
_EXTENSIONS = {
    "x86-64-v4": {"avx512vnni": "AVX512VNNI", "avx512bf16": "AVX512BF16", "amx": AMX},
    "x86-64-v3": {"avxvnni": "AVXVNNI", "amx": AMX},
    "x86-64-v2": {},
    "aarch64": {"dotprod": "ASIMDDP"},
}


@dataclass(frozen=True)
class CpuTarget(Target):
    machine: Machine = field(kw_only=True)

    @property
    def kernels(self) -> Kernels:
        return kernels_for(self.machine)

    def module(self, program: Program, weights: Mapping[str, Weight]) -> ModuleBuilder:
        # These kernels take plain ops, and leave the forms that they do not suit to the shared rules.
        plain: dict[type[Op], LoweringRule] = {
            ops.Dot: partial(matmul.lower_dot, self.machine),
            ops.Gather: partial(gather.lower, self.machine),
            ops.Overwrite: partial(cache_write.lower, self.machine),
            ops.Reduce: partial(depthwise.lower_reduce, self.machine),
            ops.SegmentReduce: partial(pointwise.lower_segments, self.machine),
            ops.Select: pointwise.map_rule(self.machine, partial(gather.lower, self.machine)),
            ops.Binary: pointwise.map_rule(self.machine, RULES[ops.Binary]),
            ops.Unary: pointwise.map_rule(self.machine, RULES[ops.Unary]),
            ops.Sort: partial(sort.lower, self.machine),
        }
        storage = Storage(program, weights, panel_rules(self.machine))
        return ModuleBuilder(storage, RULES | plain | rules_of(self.kernels), CpuCode)


def cpu_target(arch: str | None) -> CpuTarget:
    """Return the target that an `--arch` names."""
    if arch in (None, "host"):
        info = TargetInfo("cpu", "host", cpu_features())
        # Intel's vdpbf16ps is slower than two multiplications of float32.
        used = [each for each in info.needs if each != "AVX512BF16" or not is_intel()]
        return target_with(info, _machine_with(used), ["--iree-llvmcpu-target-cpu=host"])
    base, *extensions = str(arch).split("+")
    if base not in _ARCHS:
        raise DimcError(f"a CPU --arch is one of host, {', '.join(_ARCHS)}, not {arch!r}")
    if unknown := [each for each in extensions if each not in _EXTENSIONS[base]]:
        known = ", ".join(f"+{each}" for each in _EXTENSIONS[base]) or "no extension"
        raise DimcError(f"the --arch {base} takes {known}, not +{unknown[0]}")
    cpu, needs, _ = _ARCHS[base]
    flags = [f"--iree-llvmcpu-target-triple={needs[0]}-unknown-unknown-eabi-elf", f"--iree-llvmcpu-target-cpu={cpu}"]
    if features := [f"+{each}" for each in extensions if each != "amx"]:  # Only assembly uses the tiles.
        flags.append(f"--iree-llvmcpu-target-cpu-features={','.join(features)}")
    info = TargetInfo("cpu", str(arch), (*needs, *(_EXTENSIONS[base][each] for each in extensions)))
    return target_with(info, _machine_with(info.needs), flags)


def target_with(info: TargetInfo, machine: Machine, llvm_flags: Sequence[str]) -> CpuTarget:
    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        "--iree-llvmcpu-debug-symbols=false",
        f"--iree-llvmcpu-stack-allocation-limit={1 << (machine.stack_bytes - 1).bit_length()}",  # A power of 2.
    ]
    return CpuTarget(info, [*flags, *llvm_flags], machine=machine)


def _machine_with(features: Sequence[str]) -> Machine:
    for base, (_, needs, machine) in _ARCHS.items():
        if set(needs) <= set(features):
            sets = [name for name, feature in _EXTENSIONS[base].items() if feature in features]
            has_amx = "amx" in sets
            sets = [name for name in sets if not has_amx or name not in ("amx", "avx512bf16")]
            return replace(machine, instruction_sets=(*sets, *(["ssse3"] if "SSSE3" in needs else [])), has_amx=has_amx)
    return SSE
