"""Random legal layouts, and sharded programs on the NumPy backend."""

import random

from dimc.format.mesh import shard_of
from dimc.ir.evaluate import Evaluator
from dimc.passes.shard import Layout, parse_mesh, shard
from dimc.passes.shard.layout import tensors
from dimc.runtime.distributed.threads import ThreadJob
from tests.support.programs import after

MESHES = ["all:2", "all:3", "all:4", "rows:2,cols:2", "rows:2,cols:3", "rows:3,cols:2"]


def random_layout(program, seed):
    choices = random.Random(seed)
    mesh = parse_mesh(choices.choice(MESHES))
    rules = []
    together = {frozenset(dim.name for dim in value.dims if dim.root) for value in tensors(program)}
    stand_ins = {dim.name for value in tensors(program) for dim in value.dims if dim.root and dim.root.origin}
    names = sorted(name for each in together for name in each if name not in stand_ins)
    for name in choices.choices(names, k=choices.choice([1, 2, 3, 6])):
        larger = Layout(mesh, [*rules, (name, choices.choice(mesh.names))])
        if not any(map(larger.problem, together)):
            rules = larger.rules
    return Layout(mesh, rules)


def run_sharded(program, layout, weights, arguments, passes=()):
    """Each rank's results, and the ranks."""
    sharded = shard(program, layout)
    job = ThreadJob(layout.mesh, timeout=60)
    (body,) = after(sharded.program, passes).functions.values()

    def work(rank):
        own = {name: shard_of(weights[name], cuts, rank.coordinates) for name, cuts in sharded.dim_shardings.items()}
        return Evaluator(own, rank).function(body, arguments)

    return job.run(work), job.ranks
