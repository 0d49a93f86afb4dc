"""A build for CUDA. Beside IREE's module it has a launch plan, by which dimc's runtime launches the kernels itself."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from dimc.driver.bucket_build import BucketBuild
from dimc.format.launch_plan import LaunchPlan
from dimc.targets.cuda import CudaTarget
from dimc.targets.cuda.packaging import launch_plan
from dimc.targets.cuda.ptx import join_ptx
from dimc.targets.gpu.buckets import BucketModuleBuilder
from dimc.targets.iree.compiler import Compiled


class CudaBuild(BucketBuild):
    target: CudaTarget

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
