"""How far each example's results move with --quantize=int8."""

import numpy as np
import transformers

import dimc
from benchmarks import conformer, smollm, whisper
from benchmarks.options import Options

_STEPS = 48


def both(options: Options, name: str, **changes: str) -> list[dimc.Model]:
    return [dimc.load(options.example(name, quantize=kind, **changes)) for kind in (None, "int8")]


def check(options: Options) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    ids = tokenizer([*whisper.SENTENCES, *smollm.QUESTIONS])["input_ids"]
    exact, rounded = (model.encode(ids=ids)["embedding"] for model in both(options, "minilm"))
    cosine = (exact * rounded).sum(1).min()
    print(f"MiniLM: the least cosine between the two embeddings of {len(ids)} texts is {cosine:.5f}")

    # Both go on from each prefix of the exact model's text, so that one difference does not cause the next.
    models = both(options, "smollm")
    prompts = smollm.prompts(transformers.AutoTokenizer.from_pretrained(smollm.REPOSITORY))
    prompts = [prompt for prompt in prompts if len(prompt) < 100]
    texts = models[0].generate(prompt=prompts, max_new_tokens=_STEPS).rows("tokens")
    prefixes = [
        [*prompt, *text[:count]] for prompt, text in zip(prompts, texts, strict=True) for count in range(len(text))
    ]
    same = models[1].generate(prompt=prefixes, max_new_tokens=1)["tokens"][:, 0] == np.concatenate(texts)
    print(f"SmolLM2: {same.sum()} of {same.size} next tokens are the same")

    clips = [*map(whisper.speech, whisper.SENTENCES)]
    exact, rounded = (model.transcribe(audio=clips).rows("tokens") for model in both(options, "whisper"))
    print(f"Whisper: {sum(map(np.array_equal, exact, rounded))} of {len(clips)} transcripts are the same")

    models = both(options, "conformer", weights=str(conformer.random_weights(options.folder)))
    exact, rounded = (np.concatenate(model.recognize(audio=conformer.clips()).rows("log_probs")) for model in models)
    print(f"Conformer, with random weights: log-probabilities move by at most {np.abs(exact - rounded).max():.3f}")
