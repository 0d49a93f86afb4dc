"""Checks what is asked of a speech model, and hands its clips to the decoder of its kind."""

from collections.abc import Iterator, Sequence
from numbers import Real

from dimc.errors import DimcError, suggest
from dimc.format.dtypes import Array
from dimc.pipeline.processor import Processor
from dimc.pipeline.speech import ctc, transducer
from dimc.pipeline.speech.transcripts import Segment, SpeechOptions
from dimc.pipeline.speech.whisper import LongFormDecoder
from dimc.pipeline.speech.windows import Functions, UnscoredDecoder, WindowDecoder
from dimc.pipeline.text import checked_text

_PROMPT_CHARACTERS = 2**14  # More than the tokens that Whisper keeps of a prompt can spell.


def languages(processor: Processor) -> dict[str, int]:
    """The codes of Whisper's languages, with their tokens."""
    return dict(processor.settings["whisper"]["languages"] or {"en": -1})


def transcribe_clips(
    processor: Processor, functions: Functions, clips: Sequence[Array], budget: int, options: SpeechOptions
) -> Iterator[Segment]:
    """Give each clip's segments in order. Wrong options are refused at once. `functions` are the artifact's by name."""
    return (_with_whisper if "whisper" in processor.settings else _by_frames)(
        processor, functions, clips, budget, options
    )


def _by_frames(
    processor: Processor, functions: Functions, clips: Sequence[Array], budget: int, options: SpeechOptions
) -> Iterator[Segment]:
    """Transcribe with a CTC model or a transducer, which take none of Whisper's options."""
    is_ctc = "ctc" in processor.settings
    settings = processor.settings["ctc" if is_ctc else "transducer"]
    rate = processor.settings["sampling_rate"]
    for name in ("language", "translate", "beam", "prompt", "temperature"):
        if getattr(options, name):
            raise DimcError(f"{'a CTC model' if is_ctc else 'a transducer'} takes no {name}")
    if not settings["characters"]:
        reason = settings.get("refusal", "it was compiled without its vocab.json")
        raise DimcError(f"this model gives only token ids, since {reason}")

    def segments() -> Iterator[Segment]:
        if is_ctc:
            for clip, path in enumerate(ctc.best_paths(functions["transcribe"], settings, clips, budget)):
                yield from ctc.segments(clip, path, settings, rate, options.is_timed)
        else:
            for clip, words in enumerate(
                transducer.timed_words(functions["transcribe"], settings, clips, rate, budget)
            ):
                yield from ctc.segments_of(clip, words, settings, options.is_timed)

    return segments()


def _with_whisper(
    processor: Processor, functions: Functions, clips: Sequence[Array], budget: int, options: SpeechOptions
) -> Iterator[Segment]:
    """Check the options against the checkpoint, and transcribe window by window."""
    settings = processor.settings["whisper"]
    known = languages(processor)
    if options.language is not None and options.language not in [*known]:
        hint = suggest(str(options.language), known)
        raise DimcError(f"this model has no language {options.language!r}{hint}; it has {', '.join(known)}")
    if options.translate and not settings["languages"]:
        raise DimcError("this model knows only English, and so cannot translate")
    if not isinstance(options.temperature, Real) or not 0 <= options.temperature <= 1:
        raise DimcError(f"temperature is a number from 0 to 1, not {options.temperature!r}")
    prompt = "" if options.prompt is None else checked_text(options.prompt).strip()[-_PROMPT_CHARACTERS:]
    is_scored = "encode_features" in functions
    if not is_scored and (prompt or options.temperature or options.words):
        raise DimcError("this artifact takes no prompt or temperature and times no words, until it is compiled again")
    windows = (WindowDecoder if is_scored else UnscoredDecoder)(
        functions,
        settings,
        processor.tokenizer.decode,
        translate=bool(settings.get("translates") if options.translate is None else options.translate),
        beam=bool(processor.settings.get("beam") if options.beam is None else options.beam),
        prompt=processor.plain_ids(f" {prompt}") if prompt else (),
        temperature=float(options.temperature),
    )
    decoder = LongFormDecoder(windows, options, processor.settings["sampling_rate"], budget)
    return decoder.run(clips, known.get(options.language or "", -1))
