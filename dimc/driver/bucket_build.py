"""Builds for GPUs. Their functions run over capacities, and dimc's runtime launches the kernels by a launch plan."""

import json
import logging
from dataclasses import replace

from dimc.driver.iree_build import IreeBuild
from dimc.format.launch_plan import RECORDER, LaunchPlan
from dimc.ir.program import Program
from dimc.passes.capacities.buckets import with_buckets
from dimc.support.logs import logged
from dimc.targets.gpu.buckets import BucketModuleBuilder
from dimc.targets.iree.compiler import Compiled

_log = logging.getLogger(__name__)


class BucketBuild(IreeBuild):
    """A build that gives each dynamic dim a capacity before it lowers the program."""

    def _with_module(self, program: Program) -> tuple[Program, BucketModuleBuilder]:
        with logged(_log, "pass capacities"):
            padded = {each.name: with_buckets(program.functions[each.name], each) for each in self.rank_signatures}
            program = Program({name: function for name, (function, _) in padded.items()})
        module = self.target.module(program, self.stored_weights)
        assert isinstance(module, BucketModuleBuilder)
        return program, replace(module, conventions={name: convention for name, (_, convention) in padded.items()})


class VulkanBuild(BucketBuild):
    """A build whose launch plan has the module that records Vulkan's command buffers."""

    def _compile_lowered(self) -> Compiled:
        compiled = super()._compile_lowered()
        module = self._prepared[1]
        assert isinstance(module, BucketModuleBuilder)
        images = {RECORDER: compiled.recorder}
        plan = LaunchPlan.of_host_code(json.loads(compiled.host_code), {}, module.conventions, images)
        return replace(compiled, launch_plan=plan.to_bytes())
