"""A build for CUDA. Beside IREE's module it has a launch plan, by which dimc's runtime launches the kernels itself."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from dimc.driver.iree_build import IreeBuild
from dimc.format.launch_plan import LaunchPlan
from dimc.ir.program import Program
from dimc.passes.capacities.buckets import with_buckets
from dimc.support.logs import logged
from dimc.targets.cuda import CudaTarget
from dimc.targets.cuda.lowering import BucketModuleBuilder
from dimc.targets.cuda.packaging import launch_plan
from dimc.targets.cuda.ptx import join_ptx
from dimc.targets.iree.compiler import Compiled

_log = logging.getLogger(__name__)


class CudaBuild(IreeBuild):
    target: CudaTarget

    def _with_module(self, program: Program) -> tuple[Program, BucketModuleBuilder]:
        with logged(_log, "pass capacities"):
            padded = {each.name: with_buckets(program.functions[each.name], each) for each in self.rank_signatures}
            program = Program({name: function for name, (function, _) in padded.items()})
        module = self.target.module(program, self.stored_weights)
        return program, replace(module, conventions={name: convention for name, (_, convention) in padded.items()})

    def _compile_lowered(self) -> Compiled:
        _ = self.lowered
        module = self._prepared[1]
        assert isinstance(module, BucketModuleBuilder)
        # IREE works in a process of its own meanwhile.
        with ThreadPoolExecutor(1) as thread:
            kernels = thread.submit(self.target.compile_kernels, module)
            compiled = super()._compile_lowered()
            plan = launch_plan(json.loads(compiled.host_code), compiled.ptx, kernels.result(), module.conventions)
        return replace(compiled, launch_plan=plan.to_bytes())

    def _ptx(self, *, for_hopper: bool) -> str:
        plan = LaunchPlan.from_bytes(self.compile().launch_plan)
        variants = [
            variant for each in plan.kernels.values() for variant in (each.hopper if for_hopper else each.portable)
        ]
        return join_ptx([plan.images[name].decode() for name in dict.fromkeys(each.images[-1] for each in variants)])
