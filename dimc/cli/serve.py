"""`dimc serve`: serves artifacts over HTTP."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from dimc.cli import options
from dimc.errors import DimcError
from dimc.pipeline.processor import Processor
from dimc.runtime.artifact import open_artifact
from dimc.runtime.batching.batcher import MAX_DELAY, MAX_QUEUE, MAX_TOKENS, Batcher
from dimc.runtime.distributed.mpi import is_launched
from dimc.runtime.function import Function
from dimc.runtime.generation.scheduler import MAX_ROWS, Scheduler, small_chunk
from dimc.runtime.model import TIMEOUT, Model, load, load_opened
from dimc.serve.limits import Limits
from dimc.support.extras import require_extra


def _count(help: str) -> Any:
    return typer.Option(min=1, help=help)


def _seconds(help: str) -> Any:
    return typer.Option(min=0.01, max=10**6, help=help)


def serve_command(
    artifacts: Annotated[list[Path], typer.Argument(help="One .vmfb file that dimc built, or several.")],
    host: Annotated[str, typer.Option(help="There is no TLS, so by default only this machine.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="DIMC_API_KEY", help="The bearer token that all but the health routes need.")
    ] = None,
    max_body_bytes: Annotated[int, _count("A larger request gets 413.")] = Limits.body_bytes,
    max_tokens: Annotated[int, _count("A request with more, padding included, gets 400.")] = Limits.tokens,
    max_characters: Annotated[int, _count("A request with more text gets 400.")] = Limits.characters,
    max_texts: Annotated[int, _count("A request with more texts or messages gets 400.")] = Limits.texts,
    truncate: Annotated[bool, typer.Option("--truncate", help="Cut a text that is too long to embed.")] = False,
    max_audio_seconds: Annotated[float, _seconds("Longer audio gets 400.")] = Limits.audio_seconds,
    max_queue: Annotated[int, _count("With this many waiting, a request gets 503.")] = MAX_QUEUE,
    request_timeout: Annotated[float, _seconds("A request that takes longer gets 504.")] = Limits.request_seconds,
    stall_timeout: Annotated[float, _seconds("A client that stalls this long is dropped.")] = Limits.stall_seconds,
    shutdown_timeout: Annotated[float, _seconds("The grace period after SIGTERM.")] = Limits.shutdown_seconds,
    batch_tokens: Annotated[int, _count("Requests are merged up to this many tokens.")] = MAX_TOKENS,
    batch_delay: Annotated[float, typer.Option(min=0, help="The seconds that a request waits for others.")] = MAX_DELAY,
    cache_tokens: Annotated[int | None, _count("The budget of a model's KV cache.")] = None,
    max_generations: Annotated[int, _count("The most generations of a model at once.")] = MAX_ROWS,
    chunk_tokens: Annotated[int | None, _count("The tokens of a long prompt that one step prefills.")] = None,
    prefix_cache: Annotated[bool, typer.Option(help="Prompts that begin alike share their pages.")] = True,
    speculation: Annotated[bool, typer.Option(help="A step also checks guesses at the next tokens.")] = True,
    draft: Annotated[Path | None, typer.Option(help="A smaller model's artifact, which makes the guesses.")] = None,
    device: options.Device = None,
    threads: options.Threads = None,
    weights: options.Archive = None,
) -> None:
    """Serve artifacts over HTTP, with the Open Inference Protocol (KServe v2) and some of OpenAI's routes."""
    try:
        from dimc.serve.app import create_app
        from dimc.serve.running import run
        from dimc.serve.served import Catalog, ServedArtifact, ServedFunction
    except ImportError as error:
        raise DimcError(f"dimc serve needs {error.name}: pip install 'dimc[serve]'") from None
    for module in ("httptools", "python_multipart"):  # Starlette and uvicorn import these only when they need them.
        require_extra("serve", module)
    _check_options(artifacts, weights, draft, api_key)
    limits = Limits(
        body_bytes=max_body_bytes,
        tokens=max_tokens,
        characters=max_characters,
        texts=max_texts,
        truncates=truncate,
        audio_seconds=max_audio_seconds,
        request_seconds=request_timeout,
        stall_seconds=stall_timeout,
        shutdown_seconds=shutdown_timeout,
    )
    with ExitStack() as workers:

        def served_function(function: Function, processor: Processor | None) -> ServedFunction:
            batcher = Batcher(function, max_tokens=batch_tokens, max_delay=batch_delay, max_queue=max_queue)
            workers.enter_context(batcher)
            if not function._signature.is_step:
                return ServedFunction(batcher)
            scheduler = Scheduler(
                function,
                decode=processor.decode if processor else None,
                cache_tokens=cache_tokens,
                max_rows=max_generations,
                max_queue=max_queue,
                chunk_tokens=chunk_tokens or small_chunk(function),  # Another request may come at any time.
                cache_prefixes=prefix_cache,
                speculate=speculation,
                draft=load(draft, device=device, threads=threads).step if draft else None,
            )
            return ServedFunction(batcher, workers.enter_context(scheduler))

        def loaded(path: Path) -> tuple[Model, Processor | None]:
            opened = open_artifact(path)
            if is_launched() and opened.manifest.mesh:
                raise DimcError("dimc serve runs in one process, with a thread for each rank; start it without mpiexec")
            if processor := Processor.of(opened):
                processor.require_packages()
            return load_opened(opened, device, threads, weights, TIMEOUT), processor

        def served(path: Path, model: Model, processor: Processor | None) -> ServedArtifact:
            functions = {name: served_function(model[name], processor) for name in model}
            if draft and not any(each.scheduler for each in functions.values()):
                raise DimcError(f"--draft is for a language model, and {path} has no step function")
            return ServedArtifact(path.stem, int(path.stat().st_mtime), functions, processor, batch_tokens)

        # All models are loaded before any cache, which takes the memory that is left.
        models = {path: loaded(path) for path in artifacts}
        catalog = Catalog([served(path, *each) for path, each in models.items()])
        run(create_app(catalog, limits, api_key), host, port, limits, dict.fromkeys(catalog.labels.values()))


def _check_options(artifacts: list[Path], weights: Path | None, draft: Path | None, api_key: str | None) -> None:
    if len({each.stem for each in artifacts}) < len(artifacts):
        raise DimcError("artifacts are served under their files' names, so those must differ")
    if weights and len(artifacts) > 1:
        raise DimcError("--weights takes one artifact; put each .irpa beside its .vmfb")
    if draft and len(artifacts) > 1:
        raise DimcError("--draft takes one artifact")
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise DimcError("the API key is empty, or has a space at one end")
