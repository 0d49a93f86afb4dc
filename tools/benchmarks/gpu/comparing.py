"""Checks one model against the reference, and times what was right beside the peer."""

from collections.abc import Mapping, Sequence
from functools import partial

import dimc
from benchmarks.gpu import encoding, serving
from benchmarks.gpu.devices import is_simulated, open_by_target
from benchmarks.gpu.processes import noting
from benchmarks.gpu.settings import Job
from benchmarks.gpu.work import Call, Work, within
from benchmarks.timing import median_milliseconds

_COLUMNS = ("work", "dimc's error", "peer's error", "peer's form", "peer, ms", "dimc, ms", "speed-up")
_PEER_SLACK = 2  # In 16 bits it rounds more than dimc does: its residual sums and its activations too.


def compare(job: Job) -> list[str]:
    """Prints the model's table, and returns what failed."""
    settings = job.settings
    kind = encoding if job.checkpoint.is_encoder else serving
    is_timed = not is_simulated(open_by_target(settings.target))
    tolerance = kind.TOLERANCES[job.precision]
    peer_tolerance = tolerance * (1 if job.precision == "float32" else _PEER_SLACK)
    if settings.peer == "none":
        peer = None
        reference = partial(kind.answers, dimc.interpret(job.source))
        print(f"Against the NumPy backend in float32, dimc's error may be {tolerance:g}.\n")
    else:
        from benchmarks.gpu.peer.forms import Peer

        peer = Peer(job, peer_tolerance, may_use_gpu=is_timed and settings.target != "cpu")
        reference = peer.reference
        print(f"The peer is {peer}.")
        print(f"Against it in float32, dimc's error may be {tolerance:g}, and its own {peer_tolerance:g}.\n")
    _print_row(_COLUMNS)
    _print_row(["---"] * len(_COLUMNS))
    failures: list[str] = []
    for work in kind.work(job, dimc.load(job.artifact), reference):
        with noting(failures, f"{job}, {work.name}"):
            ours = within(tolerance, work.our_error(), "dimc")
            forms = peer.forms(work, failures) if peer else {}
            errors = [each.error for each in forms.values()]
            calls = {name: each.call for name, each in forms.items()}
            cells = _timed(work, calls, settings.rounds) if is_timed else _untimed(calls)
            _print_row([work.name, f"{ours:.1e}", f"{max(errors):.1e}" if errors else "-", *cells])
    return failures


def _timed(work: Work, forms: Mapping[str, Call], rounds: int) -> list[str]:
    medians = median_milliseconds([*forms.values(), *work.calls], rounds)
    ours = work.time_from(medians[len(forms) :])
    if not forms:
        return ["-", "-", f"{ours:.3f}", "-"]
    theirs, form = min(zip(medians, forms, strict=False))
    return [form, f"{theirs:.3f}", f"{ours:.3f}", f"{theirs / ours:.2f}x"]


def _untimed(forms: Mapping[str, Call]) -> list[str]:
    """Each side has run for its check."""
    return [", ".join(forms) or "-", "ran" if forms else "-", "ran", "-"]


def _print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
