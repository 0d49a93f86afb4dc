"""`dimc run`: calls an artifact from the command line."""

from pathlib import Path
from typing import Annotated

import typer

from dimc.cli import options
from dimc.cli.inputs import choose_function, read_inputs
from dimc.cli.tasks import TranscriptFormat, answer_options, answers, descriptions, transcripts
from dimc.errors import DimcError
from dimc.pipeline.pipeline import Pipeline
from dimc.runtime.artifact import open_artifact, weights_path
from dimc.runtime.calls.result import with_lengths
from dimc.runtime.checking.array_files import write_npz
from dimc.runtime.distributed.mpi import launched_rank
from dimc.runtime.model import TIMEOUT, load
from dimc.support.files import require_distinct


def run_command(
    artifact: options.Artifact,
    inputs: options.Inputs = None,
    text: Annotated[
        list[str] | None, typer.Option(help="For a checkpoint: a text to embed, classify or go on from.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each --text as a user's message.")] = False,
    schema: Annotated[Path | None, typer.Option(help="A JSON schema's file. Each answer follows it.")] = None,
    regex: Annotated[str | None, typer.Option(help="A regular expression that each answer matches whole.")] = None,
    choice: Annotated[list[str] | None, typer.Option(help="One of the texts among which an answer chooses.")] = None,
    tools: Annotated[Path | None, typer.Option(help="A JSON file of OpenAI's tools. It prints whole messages.")] = None,
    tool_choice: Annotated[str | None, typer.Option(help="auto, none, required, or a tool's name.")] = None,
    logprobs: Annotated[int | None, typer.Option(help="Print messages, with this many likeliest tokens.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="The most tokens of each answer.")] = None,
    source_language: Annotated[str | None, typer.Option(help="The texts' language, such as eng_Latn.")] = None,
    target_language: Annotated[str | None, typer.Option(help="The language to translate into.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="For a checkpoint: a file to embed or classify.")] = None,
    audio: Annotated[
        list[Path] | None, typer.Option(help="For a checkpoint: a file to transcribe, embed or classify.")
    ] = None,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="Print the segments with their times.")] = False,
    format: Annotated[
        TranscriptFormat, typer.Option(help="The transcript's format. json has the times of its words.")
    ] = TranscriptFormat.text,
    language: Annotated[str | None, typer.Option(help="The spoken language, such as de. Whisper detects it.")] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Have Whisper write English.")] = False,
    prompt: Annotated[str | None, typer.Option(help="A text that shows Whisper names and a style.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="Sample at this temperature. The default is greedy.")
    ] = None,
    batched: Annotated[bool, typer.Option("--batched", help="Cut at pauses, and decode the pieces together.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .npz file. By default, print.")] = None,
    function: options.Function = None,
    device: options.Device = None,
    threads: options.Threads = None,
    weights: options.Archive = None,
    timeout: options.Timeout = TIMEOUT,
) -> None:
    """Call a function of an artifact once, on arrays, text, images or audio."""
    asked = answer_options(schema, regex, choice, tools, tool_choice, logprobs, max_new_tokens)
    languages = {"source_language": source_language, "target_language": target_language}
    asked |= {name: each for name, each in languages.items() if each is not None}
    if asked and not text:
        raise DimcError("the options about answers go with --text")
    speech = {"language": language, "translate": translate, "prompt": prompt, "batched": batched}
    speech = {name: each for name, each in speech.items() if each}
    if (speech or timestamps or format != "text") and not audio:
        raise DimcError("the options about transcripts go with --audio")
    sampling = {"temperature": temperature} if temperature else {}
    if kinds := [each for each in (text, image, audio) if each]:
        if inputs or output or len(kinds) > 1:
            raise DimcError(
                "--text, --image and --audio print their results, and take no --input, no --output and not each other"
            )
        pipeline = Pipeline(artifact, device=device, threads=threads, weights=weights, timeout=timeout)
        if image or (audio and "encode_audio" in pipeline.model):
            if chat or sampling or speech or timestamps or format != "text":
                raise DimcError("the options about answers and transcripts do not go with embedding or classifying")
            lines = descriptions(pipeline, image or audio or [], "images" if image else "audio", function)
        elif audio:
            lines = transcripts(pipeline, audio, format, timestamps, speech | sampling)
        else:
            lines = answers(pipeline, text or [], function, chat, asked | sampling)
        if _prints(artifact):
            print(*lines, sep="\n")
        return
    if chat or sampling:
        raise DimcError("--chat goes with --text, and --temperature with that or --audio")
    if output:
        require_distinct(
            output,
            [artifact, weights or weights_path(artifact), *(text.partition("=")[2] or text for text in inputs or ())],
        )
    given = read_inputs(inputs or ())
    model = load(artifact, device=device, threads=threads, weights=weights, timeout=timeout)
    name = choose_function(artifact, [model[each]._signature for each in model], function)
    arrays = with_lengths(model[name](**given))
    if not _prints(artifact):
        return
    if output:
        write_npz(output, arrays)
    else:
        for name, array in arrays.items():
            print(f"{name}: {array.dtype}{list(array.shape)}\n{array}")


def _prints(artifact: Path) -> bool:
    """Return whether this process prints.

    Every rank of a mesh has the results, and only the first prints them. Without a mesh, each task is on its own.
    """
    return not (launched_rank() and open_artifact(artifact).manifest.mesh)
