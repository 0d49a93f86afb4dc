"""`dimc plan`: shows what a layout costs each rank."""

import dataclasses
import json
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from dimc.cli import options
from dimc.cli.tables import print_table, short_location
from dimc.support.extras import require_compiler

if TYPE_CHECKING:
    from dimc.driver.layouts import Plan
    from dimc.passes.shard.costs import Cost, Transfer


def plan_command(
    model: options.Model,
    framework: options.Framework = None,
    mesh: options.Mesh = None,
    layout: options.Layout = None,
    size: options.Sizes = None,
    memory_limit: options.MemoryLimit = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Show what a layout costs each rank. This needs neither devices nor weights."""
    require_compiler("dimc plan")
    from dimc.driver.layouts import LayoutRequest
    from dimc.driver.signatures import trace_program
    from dimc.driver.source import open_source, written_for

    request = LayoutRequest.parse(mesh if mesh or layout else "all:1", layout, options.parse_sizes(size), memory_limit)
    assert request
    with open_source(written_for(framework, model, None)) as source:
        program, _ = trace_program(source)
    plan = request.plan(program, request.resolve(program))
    if as_json:
        print(json.dumps(dataclasses.asdict(plan) | {"mesh": str(request.mesh), "layout": str(plan.layout)}, indent=2))
        return
    print(f"mesh     {request.mesh} ({request.mesh.ranks} ranks)\nlayout   {str(plan.layout) or 'none'}")
    print("sizes   ", ", ".join(f"{name}={size}" for name, size in plan.sizes.items()) or "none", end="\n\n")
    print_table(
        ["function", ">FLOPs per rank", ">weights per rank", ">activations per rank"],
        [
            [
                f"{name} (loops: one step)" if cost.has_loop else name,
                f"{cost.flops:,}",
                *map(decimal, (plan.weight_bytes, cost.activation_bytes)),
            ]
            for name, cost in plan.functions.items()
        ],
    )
    for name, cost in plan.functions.items():
        print(f"\n{name} has no collectives" if not cost.transfers else f"\ncollectives of {name}")
        if cost.transfers:
            _print_transfers(plan, cost)


def _print_transfers(plan: "Plan", cost: "Cost") -> None:
    rows = []
    totals: dict[str, list[int]] = {}
    for each, times in Counter(cost.transfers).items():
        axes = ",".join(plan.layout.mesh.names[axis] for axis in each.axes)
        figures = [times, each.values * times, each.bytes * times]
        totals[each.kind] = [*map(sum, zip(figures, totals.get(each.kind, [0] * 3), strict=True))]
        rows.append(
            [each.kind, axes, *map("{:,}".format, figures), short_location(each.location), each.type, _why(each)]
        )
    rows += [[f"total {kind}", "", *map("{:,}".format, figures), "", "", ""] for kind, figures in totals.items()]
    print_table(["collective", "over", ">times", ">values", ">bytes", "line", "tensor", ""], rows)


def _why(transfer: "Transfer") -> str:
    needs = {None: "results are whole", "bind": "every rank knows all lengths"}
    reason = needs.get(transfer.needed_by, f"gathered for {transfer.needed_by}, which has no better rule")
    remarks = [reason] if transfer.kind == "all-gather" else []
    if transfer.is_in_loop:
        remarks.append("in each step")
    return ", ".join(remarks)
