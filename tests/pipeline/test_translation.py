"""Models with an encoder through Pipeline, the command line and the server, and in a scheduler's steps."""

import json

import numpy as np
import pytest

import dimc
from dimc.cli.tasks import answers
from dimc.pipeline.translation import Direction
from tests.support import tiny_tokenizers
from tests.support.servers import ask, serving
from tests.support.tiny_checkpoints import NEW_TOKENS, PROMPTS, recording, write_checkpoint

TEXTS = ["the cat", "a cat at the sea", "x"]
GERMAN = 39


@pytest.fixture(scope="module")
def nllb(tmp_path_factory):
    folder = tiny_tokenizers.write("nllb", tmp_path_factory.mktemp("nllb"))
    dimc.compile(write_checkpoint(recording("m2m_100"), folder, pad_token_id=1)).save(folder / "nllb.vmfb")
    return folder / "nllb.vmfb"


@pytest.fixture(scope="module")
def pipeline(nllb):
    return dimc.Pipeline(nllb)


def translated(pipeline, function, source=38):
    """By the artifact's own function, which tests/models compares with transformers."""
    processor = pipeline._processor
    prompts = [[source, *processor.prompt_ids(each)] for each in TEXTS]
    rows = pipeline.model[function](prompt=prompts, max_new_tokens=NEW_TOKENS, language=[GERMAN] * 3).rows("tokens")
    return [processor.tokenizer.decode(row) for row in rows]


def test_a_caller_chooses_the_languages(pipeline):
    options = {"max_new_tokens": NEW_TOKENS, "target_language": "deu_Latn"}
    expected = translated(pipeline, "generate")
    assert pipeline.generate(TEXTS, **options) == answers(pipeline, TEXTS, None, False, options) == expected
    assert pipeline.generate(TEXTS, beam=True, **options) == translated(pipeline, "generate_beam") != expected
    assert pipeline.generate(TEXTS, source_language="deu_Latn", **options) == translated(pipeline, "generate", GERMAN)
    assert [*map("".join, pipeline.generate(TEXTS, stream=True, **options))] == expected
    assert pipeline.generate(TEXTS, temperature=1, top_k=1, **options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a target_language; it has eng_Latn, deu_Latn, fra_Latn"),
        ({"target_language": "deu_latn"}, "no language 'deu_latn'.*deu_Latn"),
        ({"target_language": "deu_Latn", "source_language": 3}, "no language 3"),
        ({"target_language": "deu_Latn", "beam": True, "temperature": 1}, "a beam search takes no temperature"),
        ({"target_language": "deu_Latn", "regex": "a"}, "takes no constraint"),
    ],
)
def test_a_request_that_cannot_be_followed(pipeline, options, message):
    with pytest.raises(dimc.DimcError, match=message):
        pipeline.generate("a", **options)


def test_the_server_translates(nllb, pipeline):
    request = {"model": "nllb", "prompt": TEXTS, "max_tokens": NEW_TOKENS - 1, "target_language": "deu_Latn"}
    with serving(nllb) as (address, _):

        def completed(**fields):
            status, text = ask(address, "/v1/completions", request | fields)
            body = json.loads(text)
            return [each["text"] for each in body["choices"]] if status == 200 else (status, body["error"]["param"])

        assert completed() == translated(pipeline, "generate")
        assert completed(use_beam_search=True, max_tokens=NEW_TOKENS) == translated(pipeline, "generate_beam")
        assert completed(use_beam_search=True, temperature=1) == (400, "temperature")
        assert completed(target_language=None) == (400, "target_language")
        assert completed(source_language="de") == (400, "source_language")
        assert completed(prompt="a " * 30) == completed(prompt="a " * 30, use_beam_search=True) == (400, "prompt")
        assert completed(echo=True) == (400, "echo")
        assert ask(address, "/v1/completions", request | {"stream": True, "use_beam_search": True})[0] == 200


@pytest.mark.fast
def test_marian_names_its_target_in_the_text(tmp_path):
    settings = tiny_tokenizers.processor(tiny_tokenizers.write("marian", tmp_path)).settings
    assert Direction.of(settings, target="fr").framed([11, 0]) == [4, 11, 0]
    with pytest.raises(dimc.DimcError, match="not told the language"):
        Direction.of(settings, source="en")


@pytest.mark.fast
def test_requests_join_between_steps_and_survive_preemption(tmp_path):
    model = dimc.interpret(write_checkpoint(recording("t5"), tmp_path))
    prompts = [*PROMPTS[1:3], np.concatenate(PROMPTS[:5])]
    expected = [row.tolist() for row in model.generate(prompt=prompts, max_new_tokens=15).rows("tokens")]
    scheduler = dimc.Scheduler(model.step, cache_tokens=48, chunk_tokens=2)
    generations = scheduler._submit_all([(each, {"max_new_tokens": 15, "end": 1}) for each in prompts])
    assert [each.wait().tokens for each in generations] == expected
    assert scheduler.preemptions > 0
    assert scheduler.cached_tokens == 0


@pytest.mark.fast
def test_a_stream_keeps_within_the_positions(tmp_path):
    model = dimc.interpret(write_checkpoint(recording("marian"), tmp_path))
    scheduler = dimc.Scheduler(model.step)
    assert len(scheduler.submit([3] * 20, max_new_tokens=None).wait().tokens) == 20
    with pytest.raises(dimc.DimcError, match="at most 20, and this one has 21"):
        scheduler.submit([3] * 21)
    with pytest.raises(dimc.DimcError, match="1 tokens too many"):
        scheduler.submit([3], decoder_prompt=[3] * 20)
    with pytest.raises(dimc.DimcError, match="no log probabilities"):
        scheduler.submit([3], prompt_logprobs=0)
    with pytest.raises(dimc.DimcError, match="first call takes its prompt"):
        model.step(tokens=[[39]])
