"""Attention to paged caches, with one query in each workgroup.

The queries and the result are [head, member, token, feature], where the members of a head share its keys. The pools are
[head, slot, feature], and the block tables [row, column]. The loops are those of `decode_attention`:

    find the token's row, by binary search
    for each block of keys: look up each key's slot in the row's block table, score it, and add its weighted value
"""

from dimc.format.caches import PAGE_SIZE
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.gpu.problems.paged_attention import PagedAttentionProblem
from dimc.targets.gpu.tiled.decode_attention import QueryPlaces, WorkgroupQuery
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.bisection import bit_length, count_leading


def launch(low: Lowering, problem: PagedAttentionProblem) -> SsaTensor:
    query = WorkgroupQuery.of(low, "paged_attention", problem)
    kernel = query.kernel
    member = query.number % problem.group
    head = query.number // problem.group % problem.heads
    token = query.number // (problem.group * problem.heads)

    def has_begun(row: Ssa) -> Ssa:
        return kernel.load(problem.rows[0], row).to_index().compare("le", token)

    row_count = kernel.size(problem.row_count)
    row = count_leading(row_count, bit_length(row_count), has_begun).max(1) - 1
    query_start, query_count, key_start, key_count = (kernel.load(each, row).to_index() for each in problem.rows)
    ring = kernel.load(problem.columns).to_index()
    lap = key_start // PAGE_SIZE // ring * ring  # A row's pages go round at most once.

    def timestep(key: Ssa) -> tuple[Size, ...]:
        column = (key_start + key) // PAGE_SIZE - lap
        page = kernel.load(problem.pages, row, column.compare("lt", ring).select(column, column - ring))
        return head, page.to_index() * PAGE_SIZE + (key_start + key) % PAGE_SIZE

    with kernel.when((token - query_start).compare("lt", query_count)):
        query.run(QueryPlaces((head, member, token), (row, head, member, token - query_start), timestep), key_count)
    return query.dispatch(problem.tokens * (problem.heads * problem.group))
