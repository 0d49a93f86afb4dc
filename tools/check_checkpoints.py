"""Compiles a real checkpoint of each family, and compares it with transformers, in one batch and row by row.

Tokens are compared on awkward texts, also for further checkpoints that are not compiled.
It needs the extra `bench`, and espeak-ng and sox for the speech.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sentence_transformers
import torch
import transformers
from benchmarks.narrow.speech import word_errors
from benchmarks.whisper import RATE, SENTENCES, speech

import dimc
from dimc.driver.pretrained import OpenCheckpoint
from dimc.models import hub
from dimc.pipeline.audio import waveform
from dimc.pipeline.processor import Processor

TOLERANCE = 2e-4
AWKWARD = [
    "Party 🎉🎉 with the 👩‍👩‍👧 and a ☃\n🎉",
    "東京都に住んでいます。你好，世界！한국어",  # noqa: RUF001
    "   leading spaces",
    "trailing spaces  ",
    "\ta tab, two\n\nlines and\u00a0a hard space\r\n",
    "ÉCOLE, e\u0301cole, ﬁn, ΟΔΟΣ and  1234.5",
    "I do n't know , it 's odd .",
    "typed [SEP] </s> <mask> [MASK] <extra_id_0> <|endoftext|> tokens",
    " ",
]
TEXTS = ["Hello world.", "Der Zug fährt um halb zehn. 你好!", *SENTENCES[::3], *AWKWARD]
LONG = " ".join([*SENTENCES, *AWKWARD]) * 40
PAIRS = [("What did the people do?", text) for text in [*TEXTS, LONG]]
PAIRS += [(LONG, "Why?"), (LONG, LONG[5:-3000]), (LONG[5:3000], LONG), (LONG[:900], LONG[:4000])]
QUESTIONS = ["What is the capital of France?", "Name three fruits.", "Explain in two sentences why the sky is blue."]
NEW_TOKENS = 24


def compare(what: str, call: Callable[[list[Any]], Sequence[Any]], items: list[Any], expected: Sequence[Any]) -> None:
    for way, results in {"in one batch": call(items), "row by row": [call([item])[0] for item in items]}.items():
        if isinstance(expected[0], np.ndarray):
            distance = max(np.abs(got - want).max() for got, want in zip(results, expected, strict=True))
            if not distance <= TOLERANCE:
                sys.exit(f"error: {what}, {way}: {distance:.1e} apart")
            print(f"{what}, {way}: at most {distance:.1e} apart")
        elif list(results) == list(expected):
            print(f"{what}, {way}: the same in all {len(items)} rows")
        else:
            sys.exit(f"error: {what}, {way}: {results}, not {expected}")


def tokens(name: str) -> None:
    """With all of a checkpoint's files, and again with only those that came before tokenizer.json."""
    folder = hub.fetch_settings(f"hf:{name}")
    compare_tokens(folder, "")
    vocabularies = ["vocab.txt", "merges.txt", "*.model"]
    is_rebuilt = name not in AS_STORED and any(any(folder.glob(each)) for each in vocabularies)
    if is_rebuilt and (folder / "tokenizer.json").exists():
        with tempfile.TemporaryDirectory() as scratch:
            ignore = shutil.ignore_patterns("tokenizer.json", "*.safetensors", "*.bin")
            compare_tokens(shutil.copytree(folder, Path(scratch) / "older", ignore=ignore), " without tokenizer.json")


def compare_tokens(folder: Path, how: str) -> None:
    ours = Processor(OpenCheckpoint(str(folder)).assets)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ids = [theirs(text).input_ids for text in TEXTS]
    compare(f"ids{how}", lambda rows: [*map(ours.prompt_ids, rows)], TEXTS, ids)
    texts = [theirs.decode(each, skip_special_tokens=True) for each in ids]
    compare(f"decoded text{how}", lambda rows: [*map(ours.tokenizer.decode, rows)], ids, texts)
    if theirs.chat_template:
        # Unlike transformers by default, dimc keeps a typed special token as text.
        chats = [[{"role": "user", "content": text}] for text in TEXTS if not text.startswith("typed")]
        ids = [theirs.apply_chat_template(each, add_generation_prompt=True).input_ids for each in chats]
        compare(f"ids of chats{how}", lambda rows: [*map(ours.prompt_ids, rows)], chats, ids)
    if "truncation" in ours.settings:
        limit = {"truncation": True, "max_length": ours.settings["truncation"]}
        compare(f"ids of a long text{how}", ours.embedding_ids, [LONG], [theirs(LONG, **limit).input_ids])
    if ours.settings.get("classifies") == "texts":
        cut = [theirs(*pair, **limit) for pair in PAIRS]
        has_segments = getattr(transformers.AutoConfig.from_pretrained(folder), "type_vocab_size", 0) > 1
        expected = [
            (each.input_ids, each.token_type_ids if has_segments else [0] * len(each.input_ids)) for each in cut
        ]
        compare(
            f"ids of pairs{how}", lambda rows: [(a, [*b]) for a, b in ours.classifier_inputs(rows)], PAIRS, expected
        )


def embeddings(pipeline: dimc.Pipeline, name: str, long: str = LONG) -> None:
    texts = [*TEXTS, long]
    compare(
        "embeddings",
        pipeline.embed,
        texts,
        [*sentence_transformers.SentenceTransformer(name).encode(texts, batch_size=1)],
    )


def pair_scores(pipeline: dimc.Pipeline, name: str) -> None:
    expected = sentence_transformers.CrossEncoder(name).predict(PAIRS, batch_size=1)
    compare("scores", lambda rows: [each["score"] for each in pipeline.classify(rows)], PAIRS, [*expected[:, None]])


def entailments(pipeline: dimc.Pipeline, name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    peer = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    pairs = [(text, "This example is about travel.") for text in [*TEXTS, LONG[:1500]]]
    expected = [peer(**tokenizer(*pair, return_tensors="pt")).logits[0].numpy() for pair in pairs]
    compare("logits", lambda rows: [[*each["logits"].values()] for each in pipeline.classify(rows)], pairs, expected)


def answers(pipeline: dimc.Pipeline, name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    peer = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    facts = "The café's owner, Zoë Müller-Brandt, paid $1,250.50 for it in Kraków on 3 May 1999."
    questions = ["Who owns the café?", "How much did she pay?", "Where did she buy it?", "When did she buy it?"]
    pairs = [(each, context) for each in questions for context in (facts, " ".join([*AWKWARD[:7], facts]))]

    def answered(pair: tuple[str, str]) -> tuple[tuple[int, int], np.ndarray]:
        inputs = tokenizer(*pair, return_tensors="pt")
        outputs = peer(inputs.input_ids)
        own = [at for at, text in enumerate(inputs.sequence_ids()) if text == 1]
        starts, ends = (each[0, [0, *own]].softmax(0)[1:] for each in (outputs.start_logits, outputs.end_logits))
        scores = torch.outer(starts, ends).triu().tril(14)
        first, last = (inputs.token_to_word(own[at]) for at in divmod(int(scores.argmax()), len(own)))
        span = inputs.word_to_chars(first, sequence_index=1).start, inputs.word_to_chars(last, sequence_index=1).end
        return span, scores.max().numpy()

    spans, scores = zip(*map(answered, pairs), strict=True)
    compare("spans", lambda rows: [(each["start"], each["end"]) for each in pipeline.answer(rows)], pairs, spans)
    compare("scores", lambda rows: [each["score"] for each in pipeline.answer(rows)], pairs, scores)
    long = [(questions[0], f"{LONG[:5000]} {facts} {LONG[:3000]}")]
    compare(
        "a long context", lambda rows: [each["answer"] for each in pipeline.answer(rows)], long, ["Zoë Müller-Brandt"]
    )


def continuations(pipeline: dimc.Pipeline, name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def continued(prompt: Any) -> str:
        if isinstance(prompt, list):
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        tokens = peer.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)[0, ids.shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    prompts = [
        [{"role": "user", "content": text}] if tokenizer.chat_template else text for text in QUESTIONS + AWKWARD[:7]
    ]
    compare(
        "text", lambda rows: pipeline.generate(rows, max_new_tokens=NEW_TOKENS), prompts, [*map(continued, prompts)]
    )


def streamed(pipeline: dimc.Pipeline, limit: int, prompts: list[str]) -> list[str]:
    return [*map("".join, pipeline.generate(prompts, max_new_tokens=limit, beam=False, stream=True))]


def translations(pipeline: dimc.Pipeline, name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    prompts = [f"translate English to German: {text}" for text in [*QUESTIONS, *SENTENCES[:3]]]
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in prompts]
    awkward = [f"translate English to German: {text}" for text in AWKWARD] + [f"summarize: {LONG[:7000]}"]
    tokens = [peer.generate(**tokenizer(each, return_tensors="pt"), max_new_tokens=NEW_TOKENS)[0] for each in awkward]
    expected = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    compare(
        "text of awkward prompts", lambda rows: pipeline.generate(rows, max_new_tokens=NEW_TOKENS), awkward, expected
    )
    compare("text in steps", partial(streamed, pipeline, NEW_TOKENS), awkward, expected)
    for beams in (1, 4):
        tokens = [peer.generate(**each, max_new_tokens=60, num_beams=beams)[0] for each in inputs]
        compare(
            f"text of a beam of {beams}",
            lambda rows, beams=beams: pipeline.generate(rows, max_new_tokens=60, beam=beams > 1),
            prompts,
            tokenizer.batch_decode(tokens, skip_special_tokens=True),
        )


def summaries(pipeline: dimc.Pipeline, name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    texts = [" ".join(SENTENCES), " ".join(QUESTIONS)]

    def summarised(**options: Any) -> list[str]:
        tokens = [peer.generate(**tokenizer(each, return_tensors="pt"), **options)[0] for each in texts]
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    limit = {"max_new_tokens": peer.generation_config.max_length - 1}
    compare("summaries", partial(pipeline.generate, **limit), texts, summarised(**limit))
    expected = summarised(max_new_tokens=NEW_TOKENS, num_beams=1)
    compare("greedy summaries in steps", partial(streamed, pipeline, NEW_TOKENS), texts, expected)


def ctc_transcripts(pipeline: dimc.Pipeline, name: str) -> None:
    processor = transformers.AutoProcessor.from_pretrained(name)
    peer = transformers.AutoModelForCTC.from_pretrained(name)
    clips = [*map(speech, SENTENCES[:3])]
    logits = [peer(**processor(clip, sampling_rate=RATE, return_tensors="pt")).logits[0] for clip in clips]
    compare("text", pipeline.transcribe, clips, [processor.decode(each.argmax(1)) for each in logits])


def parakeet_transcripts(pipeline: dimc.Pipeline, name: str) -> None:
    processor = transformers.AutoProcessor.from_pretrained(name)
    config = transformers.AutoConfig.from_pretrained(name)
    peer = getattr(transformers, config.architectures[0]).from_pretrained(name, dtype=torch.float32)
    clips = [*map(speech, SENTENCES[:4])]
    found = [peer.generate(**processor(clip, sampling_rate=RATE)) for clip in clips]
    texts = [processor.batch_decode(getattr(each, "sequences", each), skip_special_tokens=True)[0] for each in found]
    compare("text", pipeline.transcribe, clips, texts)

    def starts(rows: list[Any]) -> list[Any]:
        timed = pipeline.transcribe(rows, words=True)
        return [[round(word["start"], 2) for each in segments for word in each["words"]] for segments in timed]

    def peers_starts(result: Any) -> list[float]:
        _, (pieces,) = processor.decode(result.sequences, durations=result.durations, skip_special_tokens=True)
        return [round(each["start"], 2) for at, each in enumerate(pieces) if not at or each["token"].startswith(" ")]

    if config.is_encoder_decoder:
        compare("starts of words", starts, clips, [*map(peers_starts, found)])
    said = " ".join(SENTENCES)
    repeats = -(-150 * RATE // len(whole := speech(said)))
    heard = pipeline.transcribe(np.tile(whole, repeats))
    errors = word_errors(" ".join([said] * repeats), heard)
    print(f"{repeats * len(whole) // RATE} s in windows: {errors} errors in {repeats * len(said.split())} spoken words")


def whisper_transcripts(pipeline: dimc.Pipeline, name: str) -> None:
    processor = transformers.AutoProcessor.from_pretrained(name)
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(name)

    def generated(clip: np.ndarray, **options: Any) -> Any:
        whole = {"truncation": False, "padding": "longest"} if len(clip) > 30 * RATE else {}
        features = processor(clip, sampling_rate=RATE, return_tensors="pt", **whole).input_features
        return peer.generate(features, task="transcribe", **options)

    def text(tokens: Any) -> str:
        return processor.decode(tokens, skip_special_tokens=True).strip()

    clips = [*map(speech, SENTENCES[:3])]
    compare("text", pipeline.transcribe, clips, [text(generated(clip)[0]) for clip in clips])
    expected = [text(generated(clip, num_beams=5)[0]) for clip in clips[1:]]
    compare("text of a beam", lambda rows: pipeline.transcribe(rows, beam=True), clips[1:], expected)

    def timed(clips: list[Any]) -> list[Any]:
        return [[each["text"] for each in segments] for segments in pipeline.transcribe(clips, timestamps=True)]

    def peers_timed(clip: np.ndarray) -> list[Any]:
        segments = generated(clip, return_timestamps=True, return_segments=True)["segments"][0]
        return [text(each["tokens"]) for each in segments]

    prompt = "a list of animals: fox, dog"
    prompt_ids = processor.get_prompt_ids(prompt, return_tensors="pt")
    expected = [text(generated(clip, prompt_ids=prompt_ids)[0]) for clip in clips]
    compare("text after a prompt", lambda rows: pipeline.transcribe(rows, prompt=prompt), clips, expected)
    long = 0.8 * np.resize(np.concatenate([*map(speech, SENTENCES)]), 90 * RATE)
    clips = [clips[0], speech(SENTENCES[3])]
    compare("segments", timed, clips, [*map(peers_timed, clips)])
    with tempfile.TemporaryDirectory() as folder:
        convert = ["sox", "-R", "-t", "f32", "-c", "1", "-r", str(RATE), "-", "-r", "44100", "-c", "2", "-b", "24"]
        subprocess.run([*convert, path := f"{folder}/long.flac"], input=long.tobytes(), check=True)
        (ours,) = timed([path])
        theirs = peers_timed(waveform(path, None, RATE))
    reference = " ".join(theirs)
    differences = word_errors(reference, " ".join(ours))
    print(f"90 s of stereo at 44.1 kHz: {differences} words differ from transformers' {len(reference.split())}")


CHECKS = {
    "sentence-transformers/all-mpnet-base-v2": embeddings,
    "cross-encoder/ms-marco-MiniLM-L6-v2": pair_scores,
    "answerdotai/ModernBERT-base": partial(embeddings, long=LONG[:2000]),
    "distilbert/distilbert-base-cased-distilled-squad": answers,
    "HuggingFaceTB/SmolLM2-135M-Instruct": continuations,
    "distilbert/distilgpt2": continuations,
    "google-t5/t5-small": translations,
    "facebook/bart-large-cnn": summaries,
    "facebook/bart-large-mnli": entailments,
    "nvidia/parakeet-ctc-0.6b": parakeet_transcripts,
    "nvidia/parakeet-tdt-0.6b-v3": parakeet_transcripts,
    "facebook/wav2vec2-base-960h": ctc_transcripts,
    "openai/whisper-base": whisper_transcripts,
}
SPEECH = (ctc_transcripts, parakeet_transcripts, whisper_transcripts)
AS_STORED = ["sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]  # Only its tokenizer.json has its rules.
TOKENS_ONLY = [
    *AS_STORED,
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-bert/bert-base-multilingual-cased",
    "dslim/bert-base-NER",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "google/flan-t5-small",
]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*CHECKS, *TOKENS_ONLY]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(known)}; by default all")
    names = parser.parse_args().names or known
    if unknown := set(names) - set(known):
        parser.error(f"there is no check of {', '.join(unknown)}")
    for name in names:
        print(f"\n{name}")
        if CHECKS.get(name) not in SPEECH:
            tokens(name)
        if name not in CHECKS:
            continue
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            dimc.compile(f"hf:{name}").save(artifact := Path(folder) / "model.vmfb")
            print(f"fetched and compiled in {time.perf_counter() - start:.0f} s")
            CHECKS[name](dimc.Pipeline(artifact), name)


if __name__ == "__main__":
    main()
