"""Whatever a random model would like to say, its answer follows the constraint. Its log probabilities are its own."""

import json
import re
import subprocess
import sys

import jsonschema
import numpy as np
import pytest

import dimc
from dimc.pipeline.language.constraints import output_rule
from tests.pipeline.agents import HELLO, PLACE, TOOLS, write_agent
from tests.support.reference import softmax

ORDER = {
    "type": "object",
    "properties": {
        "where": {"$ref": "#/$defs/place"},
        "sizes": {"type": "array", "items": {"enum": ["S", "M", 3]}, "minItems": 1, "maxItems": 3},
        "count": {"type": "integer", "minimum": 7, "maximum": 120},
    },
    "required": ["where", "sizes", "count"],
    "additionalProperties": False,
    "$defs": {"place": PLACE},
}


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    dimc.compile(write_agent(folder / "checkpoint")).save(folder / "agent.vmfb")
    return folder / "agent.vmfb"


@pytest.fixture(scope="module")
def pipeline(artifact):
    return dimc.Pipeline(artifact)


@pytest.mark.parametrize("prompt", [HELLO, "Hello"], ids=["chat", "text"])
def test_answers_follow_their_schema(pipeline, prompt):
    texts = pipeline.generate([prompt] * 12, temperature=2, top_p=0.9, response_format=formatted(ORDER))
    for text in texts:
        jsonschema.validate(json.loads(text), ORDER)
    assert len({*texts}) > 6


def test_a_regex_and_a_choice(pipeline):
    pattern = r"(\d{2}/ö){1,2} \.\n?"
    assert all(re.fullmatch(pattern, each) for each in pipeline.generate(["a"] * 8, temperature=3, regex=pattern))
    choices = ['"a"', "東 .", "a\\b\n"]
    assert {*pipeline.generate([HELLO] * 40, temperature=50, choice=choices)} == {*choices}
    assert "".join(pipeline.generate("a", stream=True, choice=["only this"])) == "only this"


def test_a_text_is_the_same_alone_in_a_batch_and_without_guesses(pipeline):
    options = {"temperature": 1.5, "seed": 3, "min_p": 0.01, "response_format": formatted(ORDER)}
    steps = pipeline._scheduler.steps
    alone = pipeline.generate("Hello", **options)
    steps = pipeline._scheduler.steps - steps
    assert pipeline.generate(["a cat", "Hello", HELLO], **options)[1] == alone
    plain = dimc.Scheduler(pipeline.model.step, decode=pipeline._processor.decode, speculate=False)
    ((prompt, own),) = pipeline._submissions(["Hello"], output_rule(formatted(ORDER)), None)
    generation = plain.submit(prompt, **own, temperature=1.5, seed=3, min_p=0.01).wait()
    assert generation.text == alone
    assert steps < len(generation.tokens) / 2  # Forced tokens come several at a time.


def test_a_required_call(pipeline):
    for message in pipeline.chat(
        [HELLO] * 6, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, temperature=9
    ):
        (call,) = message["tool_calls"]
        assert (message["content"], message["finish_reason"]) == (None, "tool_calls")
        schema = PLACE if call["function"]["name"] == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": formatted({"type": "array", "uniqueItems": True})}, "not supported: .*uniqueItems"),
        ({"response_format": formatted({"not": {}, "x-guidance": {"lenient": True}})}, "not supported: .*not"),
        ({"response_format": formatted({"$ref": "other.json"})}, "not supported"),
        ({"response_format": formatted({"type": "integer", "minimum": 2, "maximum": 1})}, "not supported"),
        ({"response_format": formatted({"enum": [*range(30000)]})}, "131072 characters"),
        ({"regex": "a(?=b)"}, "not supported: .*look-"),
        ({"regex": "a", "choice": ["a"]}, "one of"),
        ({"choice": []}, "not empty"),
    ],
)
def test_bad_constraints(pipeline, options, message):
    with pytest.raises(dimc.DimcError, match=message):
        pipeline.generate("a", **options)


def test_min_p_leaves_out_what_is_unlikely(pipeline):
    weights = softmax(pipeline.model.step(tokens=[[5]])["logits"][0].astype(float) / 2)
    likely = {*np.flatnonzero(weights >= 0.4 * weights.max())}
    generations = [
        pipeline._scheduler.submit([5], max_new_tokens=1, temperature=2, min_p=0.4, seed=each) for each in range(300)
    ]
    assert {each.wait().tokens[0] for each in generations} == likely
    assert 1 < len(likely) < 40


@pytest.mark.parametrize("options", [{}, {"chunk_tokens": 2, "cache_tokens": 208}])
def test_logprobs_are_those_of_each_prefix_alone(pipeline, options):
    scheduler = dimc.Scheduler(pipeline.model.step, **options)
    text = [7, 8, 9, 10] * 40
    scheduler.submit(text, max_new_tokens=1).wait()  # Its pages are cached, and have no logits.
    asked = {"max_new_tokens": 30, "logprobs": 3, "prompt_logprobs": 2, "temperature": 0.3, "seed": 0}
    prompts = [text, text[:1], text[:20]]
    for prompt, generation in [(each, scheduler.submit(each, **asked)) for each in prompts]:
        tokens = [*prompt, *generation.wait().tokens]
        logits = pipeline.model.step(tokens=[tokens[:end] for end in range(1, len(tokens))])["logits"]
        expected = np.log(softmax(logits.astype(float)))
        found = [*generation.prompt_logprobs, *generation.logprobs]
        assert [each.token for each in found] == tokens[1:]
        np.testing.assert_allclose([each.logprob for each in found], expected[range(len(found)), tokens[1:]], atol=1e-5)
        assert [[*each.top] for each in generation.logprobs] == np.argsort(-expected[len(prompt) - 1 :])[:, :3].tolist()


def test_a_score_spells_its_tokens(pipeline):
    scores = pipeline.score("aö cat", top=1)
    assert [each["token"] for each in scores] == ["bytes:\\xc3", "bytes:\\xb6", " cat"]
    assert all(each["logprob"] <= each["top_logprobs"][0]["logprob"] < 0 for each in scores)


def test_dimc_run(artifact, tmp_path):
    def run(*options):
        command = [sys.executable, "-m", "dimc", "run", artifact, "--text", "Hello", *options]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    (tmp_path / "schema.json").write_text(json.dumps(ORDER), encoding="utf-16")
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS), encoding="utf-8-sig")
    jsonschema.validate(run("--chat", "--schema", tmp_path / "schema.json"), ORDER)
    (call,) = run("--tools", tmp_path / "tools.json", "--tool-choice", "now")["tool_calls"]
    assert call["function"] == {"name": "now", "arguments": "{}"}
