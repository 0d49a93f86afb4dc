"""`dimc serve`."""

import signal
import socket
import sys
from contextlib import ExitStack
from typing import Annotated

import typer

from dimc.cli import options
from dimc.errors import DimcError
from dimc.runtime.artifact import open_artifact
from dimc.runtime.batching.batcher import MAX_DELAY, MAX_QUEUE, MAX_TOKENS, Batcher
from dimc.runtime.distributed.mpi import is_launched
from dimc.runtime.model import load


def serve_command(
    artifact: options.Artifact,
    host: Annotated[
        str, typer.Option(help="There is no authentication, so by default only this machine.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="A larger request gets 413.")] = 2**26,
    max_tokens: Annotated[int, typer.Option(min=1, help="A request with more, padding included, gets 400.")] = 2**19,
    max_queue: Annotated[int, typer.Option(min=1, help="With this many waiting, a request gets 503.")] = MAX_QUEUE,
    batch_tokens: Annotated[int, typer.Option(min=1, help="Requests are merged up to this many tokens.")] = MAX_TOKENS,
    batch_delay: Annotated[float, typer.Option(min=0, help="The seconds that a request waits for others.")] = MAX_DELAY,
    device: options.Device = None,
    threads: options.Threads = None,
    weights: options.Archive = None,
) -> None:
    """Serve an artifact over HTTP, with the Open Inference Protocol (KServe v2)."""
    try:
        import uvicorn

        from dimc.serve.app import Limits, create_app
    except ImportError as error:
        raise DimcError(f"dimc serve needs {error.name}: pip install 'dimc[serve]'") from None
    if is_launched() and open_artifact(artifact).manifest.mesh:
        raise DimcError("dimc serve runs in one process, with a thread for each rank; start it without mpiexec")
    model = load(artifact, device=device, threads=threads, weights=weights)
    with ExitStack() as stack:
        batchers = {
            name: stack.enter_context(
                Batcher(model[name], max_tokens=batch_tokens, max_delay=batch_delay, max_queue=max_queue)
            )
            for name in model
        }
        app = create_app(batchers, artifact.stem, Limits(max_body_bytes, max_tokens))
        listener = stack.enter_context(_listen(host, port))
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
        # uvicorn finishes its requests and then raises the signal again, which should not count as a crash.
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, server.handle_exit)
        address = f"[{host}]" if ":" in host else host
        print(
            f"serving {', '.join(model)} on http://{address}:{listener.getsockname()[1]}", file=sys.stderr, flush=True
        )
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise DimcError(f"cannot listen on {host}:{port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit this.
    return listener
