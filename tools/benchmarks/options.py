"""What the command line asks of a benchmark, and the artifacts that it builds."""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dimc

EXAMPLES = Path(__file__).parents[2] / "examples"


@dataclass(frozen=True)
class Options:
    folder: Path
    target: str
    arch: str | None
    quantize: str | None
    threads: int
    rounds: int | None
    # Of the benchmarks on the simulator.
    work: Sequence[str] = ()
    sources: Sequence[str] = ()
    kernels: int = 0
    layers: int | None = None
    steps: int | None = None

    def example(self, name: str | Path, label: str = "", **changes: str | None) -> Path:
        """A model file, compiled with the command. `changes` are further options; `label` marks its file."""
        return self.built(name if isinstance(name, Path) else EXAMPLES / f"{name}.py", label, **changes)

    def built(self, source: str | Path, label: str = "", **changes: str | None) -> Path:
        """The same of anything that the command compiles, such as `hf:ORG/NAME`."""
        options = {"target": self.target, "arch": self.arch, "quantize": self.quantize} | changes
        flags = [f"--{option}={value}" for option, value in options.items() if value]
        output = self.folder / f"{Path(source).stem}{label}{''.join(flags).replace('/', '')}.vmfb"
        if not output.exists():
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "dimc", "compile", source, "-o", output, *flags], check=True)
            print(f"{Path(source).name} {' '.join(flags)} compiles in {time.perf_counter() - start:.1f} s", flush=True)
        return output

    def compile(self, exports: Any, **options: Any) -> Path:
        output = self.folder / f"{time.monotonic_ns()}.vmfb"
        dimc.compile(exports, target=self.target, arch=self.arch, **options).save(output)
        return output


@contextmanager
def serving(artifact: Path, options: Options, *flags: str) -> Iterator[str]:
    """The address of `dimc serve`, on a free port of this machine."""
    command = [sys.executable, "-m", "dimc", "serve", artifact, "--port=0", f"--threads={options.threads}", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            message, scheme, address = server.stderr.readline().strip().partition("http://")
            if not scheme:
                sys.exit(message)
            yield address
        finally:
            server.terminate()
