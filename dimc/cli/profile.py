"""`dimc profile`: times the kernels of a call."""

import itertools
import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from dimc.cli import options
from dimc.cli.inputs import choose_function, read_inputs
from dimc.cli.tables import print_table
from dimc.errors import DimcError
from dimc.format.manifest import public_functions
from dimc.runtime.artifact import open_artifact
from dimc.runtime.checking.profiling import Profile, profile
from dimc.runtime.checking.samples import check_sizes, samples
from dimc.support.files import replacing, require_distinct

_MOST_LINES = 4


def profile_command(
    artifact: options.Artifact,
    inputs: options.Inputs = None,
    size: options.Sizes = None,
    function: options.Function = None,
    trace: Annotated[Path | None, typer.Option(help="Write a JSON trace, which ui.perfetto.dev opens.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many kernels to list.")] = 20,
    threads: options.Threads = None,
    weights: options.Archive = None,
) -> None:
    """Show where a call's time goes. An input that is not given is random, of the sizes that --size gives."""
    if trace:
        require_distinct(trace, [artifact, weights])
    opened = open_artifact(artifact)
    sizes = options.parse_sizes(size)
    signatures = {
        each.name: each for each in public_functions(opened.manifest.functions) if each in opened.manifest.functions
    }
    for each in signatures.values():
        if each.greedy and each.greedy.name == function:
            raise DimcError(f"{function} is a loop over {each.name}, which has all its kernels; profile that")
    signature = signatures[choose_function(artifact, [*signatures.values()], function)]
    check_sizes([signature], sizes)
    given = read_inputs(inputs or ())
    drawn = next(samples(signature, sizes, seed=0))
    # An input that is given brings its own lengths.
    own = {signature.dims[index].name for each in signature.inputs if each.name in given for index in each.dims}
    measured = profile(opened, signature, {name: drawn[name] for name in drawn.keys() - own} | given, threads, weights)
    _print(measured, top)
    if trace:
        with replacing(trace) as file:
            file.write(json.dumps(_trace(measured)).encode())


def _print(measured: Profile, top: int) -> None:
    """Print the costliest kernels as a table, and the time between the dispatches."""
    durations: dict[str, list[int]] = defaultdict(list)
    for each in measured.dispatches:
        durations[each.kernel].append(each.duration_ns)
    ranked = sorted(durations.items(), key=lambda item: -sum(item[1]))
    total = sum(map(sum, durations.values()))
    rest = [duration for _, own in ranked[top:] for duration in own]
    rows = []
    listed = ranked[:top]
    if rest:
        listed.append((f"{len(ranked) - top} others", rest))
    for kernel, own in listed:
        rates = [f"{amount / max(sum(own), 1):.1f}" for amount in measured.work.get(kernel, ())] or ["", ""]
        lines = measured.lines.get(kernel, [])
        where = " ".join(lines[:_MOST_LINES])
        if len(lines) > _MOST_LINES:
            where += " ..."
        rows.append([f"{sum(own) / 1e6:.3f}", f"{sum(own) / max(total, 1):.1%}", str(len(own)), *rates, kernel, where])
    print_table([">ms", ">share", ">times", ">GFLOP/s", ">GB/s", "kernel", "source"], rows)
    gaps = (
        max(after.start_ns - each.start_ns - each.duration_ns, 0)
        for each, after in itertools.pairwise(measured.dispatches)
    )
    print(f"\n{total / 1e6:.3f} ms in {len(measured.dispatches)} dispatches, and {sum(gaps) / 1e6:.3f} ms between them")
    if measured.dropped_events:
        print(
            f"The profiler could not keep up, and lost {measured.dropped_events} events. So these totals are too low."
        )


def _trace(measured: Profile) -> dict[str, object]:
    """Return the dispatches in Chrome's trace event format. Dispatches that overlap go on different tracks."""
    events = []
    ends: list[int] = []
    for each in measured.dispatches:
        track = next((number for number, end in enumerate(ends) if end <= each.start_ns), len(ends))
        ends[track : track + 1] = [each.start_ns + each.duration_ns]
        start = each.start_ns - measured.dispatches[0].start_ns
        source = " ".join(measured.lines.get(each.kernel, []))
        times = {"ts": start / 1000, "dur": each.duration_ns / 1000}
        events.append({"name": each.kernel, "ph": "X", "pid": 1, "tid": track + 1, **times, "args": {"source": source}})
    return {"traceEvents": events}
