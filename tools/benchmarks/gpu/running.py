"""The order of a run: everything is compiled first, so that no build takes a core from a timing."""

from collections.abc import Sequence

from benchmarks.gpu import eager, encoding, programs
from benchmarks.gpu.building import build
from benchmarks.gpu.comparing import compare
from benchmarks.gpu.devices import is_simulated, open_by_target
from benchmarks.gpu.processes import in_new_process, noting
from benchmarks.gpu.settings import Job, Settings
from dimc import DimcError

_STARTED = "minilm"


def run(settings: Settings, jobs: Sequence[Job], workloads: Sequence[str], checks_programs: bool) -> None:
    device = in_new_process(open_by_target, settings.target)
    print(f"dimc's target {settings.target} runs on {device}.", flush=True)
    if is_simulated(device):
        print("The device is simulated, so every side runs but none is timed.", flush=True)
    elif settings.is_small:
        print("The models are tiny, so their times say nothing about real ones.", flush=True)
    failures: list[str] = []
    for job in build(jobs, failures):
        print(f"\n## {job}\n", flush=True)
        with noting(failures, str(job)):
            # These come first, since the driver keeps on disk what it has made of PTX.
            starts = [in_new_process(encoding.first_answer, job) for _ in range(2 if job.name == _STARTED else 0)]
            failures += (wrong := in_new_process(compare, job))
            if starts and not wrong:
                _print_starts(starts, is_timed=not is_simulated(device))
    if workloads:
        print(f"\n## Other work\n\n{eager.HEADER}", flush=True)
    for name in workloads:
        with noting(failures, name):
            in_new_process(eager.compare, name, settings)
    if checks_programs:
        print("\n## Test programs\n", flush=True)
        with noting(failures, "the test programs"):
            programs.check(settings)
    if failures:
        raise DimcError("\n  ".join(["these failed:", *failures]))
    print("\nEvery result is right.")


def _print_starts(starts: Sequence[tuple[float, float]], is_timed: bool) -> None:
    print()
    for process, (loading, calling) in zip(("a first", "a second"), starts, strict=True):
        times = f"{loading:.0f} + {calling:.0f} = {loading + calling:.0f} ms" if is_timed else "ran"
        print(f"Loading and the first answer, in {process} process whose device is up: {times}", flush=True)
