"""Completions and chats through OpenAI's stock client, on tiny checkpoints. The word `wN` is the token N."""

import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dimc
from tests.support import streaming
from tests.support.servers import ask, metrics, serving
from tests.support.tiny_checkpoints import NEW_TOKENS, TOKENS, recording, text_of, write_chat_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The client says so of completions.

TEXTS = [*map(text_of, TOKENS)]
EXPECTED = recording("llama")["results"]["tokens"]
CONTINUATIONS = [f" {text_of(tokens)}" for tokens in EXPECTED]
GREEDY = {"model": "llama", "temperature": 0, "max_tokens": NEW_TOKENS}
CHAT = [{"role": "developer", "content": text_of(TOKENS[0][:4])}]
CHAT.append({"role": "user", "content": [{"type": "text", "text": text_of(TOKENS[0][4:])}]})
ENDLESS = {"model": "llama", "prompt": "w3", "max_tokens": 10**6, "ignore_eos": True}
STEP = '{model="llama"}'


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders")
    checkpoint = write_chat_checkpoint(folder / "llama", "llama", max_position_embeddings=10**6)
    dimc.compile(checkpoint).save(folder / "llama.vmfb")
    dimc.compile(streaming.step).save(folder / "own.vmfb")
    return folder / "llama.vmfb", folder / "own.vmfb"


@pytest.fixture(scope="module")
def address(artifacts):
    with serving(*artifacts, "--max-texts=20", "--cache-tokens=100000") as (address, _):
        yield address


def client_of(address):
    return openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", max_retries=0)


@pytest.fixture
def client(address):
    with client_of(address) as client:
        yield client


def eventually(address, name, value):
    for _ in range(3000):
        if metrics(address).get(name) == value:
            return
        time.sleep(0.01)
    raise AssertionError(f"{name} did not become {value}")


def joined(chunks, count, text):
    texts = [""] * count
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += text(choice) or ""
    return texts


@pytest.mark.parametrize("prompt", [TEXTS, [each.tolist() for each in TOKENS]])
def test_completions(client, prompt):
    response = client.completions.create(prompt=prompt, **GREEDY)
    assert [(each.text, each.finish_reason) for each in response.choices] == [(x, "length") for x in CONTINUATIONS]
    assert (response.object, response.usage.prompt_tokens, response.usage.total_tokens) == ("text_completion", 19, 40)
    chunks = [*client.completions.create(prompt=prompt, stream=True, echo=True, **GREEDY)]
    assert joined(chunks, 3, lambda each: each.text) == [*map(str.__add__, TEXTS, CONTINUATIONS)]
    assert len(chunks) == 3 * (1 + NEW_TOKENS)


def test_chats(client):
    response = client.chat.completions.create(messages=CHAT, **GREEDY)
    (choice,) = response.choices
    assert (choice.message.role, choice.message.content) == ("assistant", CONTINUATIONS[0])
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (11, NEW_TOKENS)
    answer = choice.message.model_copy(update={"content": text_of(EXPECTED[0][:3])})
    again = client.chat.completions.create(
        model="llama", messages=[*CHAT, answer.model_dump()], temperature=0, max_completion_tokens=4, store=False
    )
    assert again.choices[0].message.content == f" {text_of(EXPECTED[0][3:])}"


def test_usage_reports_the_tokens_that_a_salt_has_cached(client):
    options = {"prompt": "w5 " * 40, "n": 2, **GREEDY}
    responses = [client.completions.create(extra_body={"cache_salt": salt}, **options) for salt in ("a", "b", "a")]
    assert [each.usage.prompt_tokens_details.cached_tokens for each in responses] == [0, 0, 32]
    assert len({choice.text for each in responses for choice in each.choices}) == 1


@pytest.mark.thorough
def test_a_draft_model(artifacts):
    with serving(artifacts[0], f"--draft={artifacts[0]}") as (address, _), client_of(address) as client:
        assert client.completions.create(prompt=TEXTS[0], **GREEDY).choices[0].text == CONTINUATIONS[0]
        assert metrics(address)['dimc_calls_total{model="llama"}'] < NEW_TOKENS
    pipeline = dimc.Pipeline(artifacts[0], draft=artifacts[0])
    assert pipeline.generate(TEXTS, max_new_tokens=NEW_TOKENS) == CONTINUATIONS


def test_a_streamed_chat(client):
    options = {"messages": CHAT, "stream_options": {"include_usage": True}, **GREEDY}
    *chunks, last = client.chat.completions.create(stream=True, **options)
    assert [each.choices[0].delta.role for each in chunks] == ["assistant", *[None] * NEW_TOKENS]
    assert [each.choices[0].finish_reason for each in chunks] == [*[None] * NEW_TOKENS, "length"]
    assert joined(chunks, 1, lambda each: each.delta.content) == CONTINUATIONS[:1]
    assert (last.choices, last.usage.total_tokens, last.id) == ([], 11 + NEW_TOKENS, chunks[0].id)
    with client.chat.completions.stream(**options) as stream:
        assert stream.until_done().current_completion_snapshot.choices[0].message.content == CONTINUATIONS[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": ["4 w10 w3", "zzz"]}, " w2", "stop"),
        ({"extra_body": {"stop_token_ids": [34]}}, " w24 w10", "stop"),
        ({"logit_bias": {"7": 100}, "max_tokens": 2}, " w7 w7", "length"),
        ({"temperature": 2, "top_p": 0}, CONTINUATIONS[1], "length"),
        ({"temperature": 2, "extra_body": {"top_k": 1}}, CONTINUATIONS[1], "length"),
    ],
)
def test_options(client, options, text, reason, stream):
    assert CONTINUATIONS[1].startswith(" w24 w10 w34")
    response = client.completions.create(prompt=TEXTS[1], stream=stream, **GREEDY | options)
    chunks = [*response] if stream else [response]
    assert (joined(chunks, 1, lambda each: each.text), chunks[-1].choices[0].finish_reason) == ([text], reason)


def test_choices_take_the_seeds_in_turn(client, artifacts):
    response = client.completions.create(model="llama", prompt=TEXTS[:2], n=3, seed=5, top_p=0.9, temperature=1.5)
    pipeline = dimc.Pipeline(artifacts[0])
    options = {"max_new_tokens": 16, "top_p": 0.9, "temperature": 1.5}
    expected = [pipeline.generate(text, seed=seed, **options) for text in TEXTS[:2] for seed in (5, 6, 7)]
    assert [each.text for each in response.choices] == expected
    assert len({*expected}) == 6


@pytest.mark.parametrize(
    ("changes", "param", "message"),
    [
        ({"messages": []}, "messages", "from 1 to 20"),
        ({"messages": CHAT * 11}, "messages", "from 1 to 20"),
        ({"messages": [{"role": "function", "content": ""}]}, "messages[0].role", "one of system"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content", "a text"),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, "messages[0].tool_calls", "has an id"),
        ({"messages": [{"role": "user", "tool_calls": [1]}]}, "messages[0].tool_calls", "supports no"),
        ({"tools": [{"type": "function"}]}, "tools", "a tool is"),
        ({"top_logprobs": 2}, "top_logprobs", "goes with logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "from 0 to 20"),
        ({"tool_choice": "required"}, "tool_choice", "with tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "response_format is"),
        ({"temperature": 2.5}, "temperature", "from 0 to 2"),
        ({"top_p": "1"}, "top_p", "from 0 to 1"),
        ({"max_tokens": 0}, "max_tokens", "from 1 on"),
        ({"n": 21}, "n", "20 choices"),
        ({"stop": ["a"] * 17}, "stop", "at most 16"),
        ({"logit_bias": {"40": 1}}, "logit_bias", "no token from 0 to 39"),
        ({"stream_options": {"include_usage": True}}, "stream_options", "go with stream"),
        ({"extra_body": {"min_p": 1.1}}, "min_p", "from 0 to 1"),
        ({"extra_body": {"typical_p": 0.1}}, "typical_p", "no field"),
        ({"messages": [{"role": "user", "content": "w1 " * 100_001}]}, "messages", "cache holds 100000 tokens"),
    ],
)
def test_bad_chats(client, changes, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as raised:
        client.chat.completions.create(**GREEDY | {"messages": CHAT} | changes)
    assert raised.value.param == param


def test_fields_that_change_nothing(client):
    neutral = {"top_k": -1, "min_p": 0.0, "use_beam_search": False, "prompt_cache_options": {}, "unheard_of": None}
    response = client.chat.completions.create(**GREEDY, messages=CHAT, extra_body=neutral)
    assert response.choices[0].message.content == CONTINUATIONS[0]


def test_a_small_server_names_its_cache_and_takes_more_choices_than_its_queue_holds(artifacts):
    limits = ["--max-generations=1", "--max-queue=1", "--cache-tokens=64"]
    with serving(*artifacts, *limits) as (address, _), client_of(address) as client:
        with pytest.raises(openai.BadRequestError, match=r"cache holds 64 tokens, and a prompt has 65.*--cache-tokens"):
            client.completions.create(prompt="w1 " * 65, **GREEDY)
        choices = client.completions.create(prompt=[TEXTS[0]] * 5, **GREEDY).choices
        assert [each.text for each in choices] == [CONTINUATIONS[0]] * 5
        chunks = [*client.chat.completions.create(**GREEDY, messages=CHAT, n=2, stream=True)]
        # The second choice waits for the first, and so does its opening chunk.
        assert [each.choices[0].index for each in chunks] == sorted([0, 1] * (NEW_TOKENS + 1))


FIELDS = ["prompt", "messages", "n", "stop", "seed", "top_k", "logit_bias", "stream_options", "stop_token_ids", "echo"]
FIELDS += ["temperature", "repetition_penalty", "logprobs", "stream", "tools", "tool_choice", "min_p"]
FIELDS += ["response_format", "structured_outputs", "guided_json", "chat_template_kwargs", "top_logprobs"]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=3)
KEYS = st.sampled_from(["role", "content", "name", "type", "text", "1"])
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2))


@settings(max_examples=150)
@given(st.booleans(), st.dictionaries(st.sampled_from(FIELDS), JSON, max_size=2))
def test_no_field_is_the_fault_of_the_server(address, is_chat, changes):
    path, own = ("chat/completions", {"messages": CHAT}) if is_chat else ("completions", {"prompt": "w1"})
    status, text = ask(address, f"/v1/{path}", GREEDY | own | changes)
    assert status in (200, 400), text


def test_a_step_function_of_a_model_file_takes_tokens(address):
    body = {"tokens": [3, 4], "parameters": {"max_new_tokens": 5}}
    expected = streaming.greedy_after([3, 4], 5)
    assert json.loads(ask(address, "/v2/models/own/generate", body)[1]) == {
        "tokens": expected,
        "finish_reason": "length",
    }
    events = ask(address, "/v2/models/own/generate_stream", body)[1].split("\n\n")[:-1]
    assert [json.loads(each.removeprefix("data: "))["tokens"][0] for each in events] == expected
    assert "a bad token" in ask(address, "/v2/models/own/generate_stream", {"tokens": [streaming.POISON]})[1]
    assert ask(address, "/v2/models/own/generate", {"tokens": [3], "parameters": {"beam": 2}})[0] == 400
    assert "no step function" in ask(address, "/v2/models/llama.generate/generate", body)[1]


@pytest.mark.parametrize("stream", [False, True])
def test_an_endless_request_blocks_no_other_and_ends_with_its_client(address, client, stream):
    before = metrics(address)
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(ENDLESS | {"stream": stream}))
        eventually(address, f"dimc_running_generations{STEP}", 1)
        assert client.completions.create(prompt=TEXTS[0], **GREEDY).choices[0].text == CONTINUATIONS[0]
        assert metrics(address)[f"dimc_cache_tokens{STEP}"] > 0
    eventually(address, f"dimc_cache_tokens{STEP}", 0)
    after = metrics(address)
    grown = {name: after[name] - before.get(name, 0) for name in after}
    assert grown[f"dimc_first_token_seconds_count{STEP}"] == 2
    assert grown[f"dimc_input_tokens_total{STEP}"] == 12
    assert grown[f"dimc_output_tokens_total{STEP}"] > NEW_TOKENS


def test_a_full_queue_a_deadline_and_a_shutdown(artifacts):
    limits = ["--max-generations=1", "--max-queue=1", "--request-timeout=2", "--shutdown-timeout=0.1"]
    options = {name: value for name, value in ENDLESS.items() if name != "ignore_eos"}
    options |= {"stream": True, "extra_body": {"ignore_eos": True}}
    with serving(*artifacts, *limits, is_quiet=False) as (address, process), client_of(address) as client:
        running = client.completions.create(**options)
        next(running)
        waiting = client.completions.create(**options)
        assert ask(address, "/v1/completions", ENDLESS)[0] == 503
        for stream in (running, waiting):
            with pytest.raises(openai.APIError, match="did not end within 2 s"):
                list(stream)
        last = client.completions.create(**options)
        process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(last)


def _request(number):
    generator = np.random.default_rng(number)
    size, count = (int(2 ** generator.uniform(0, most)) for most in (7, 5.5))
    options = {"temperature": float(generator.choice([0, 0.8, 2])), "top_p": float(generator.choice([0.7, 1]))}
    options |= {"seed": number, "stop": [f"w{generator.integers(40)} w1"]}
    return text_of(generator.integers(0, 40, size)), count, options


def _send(address, number):
    """The text, or None of a request that is malformed or abandoned."""
    prompt, count, options = _request(number)
    body = {"model": "llama", "prompt": prompt, "max_tokens": count, "stream": number % 2 == 0} | options
    if number % 25 == 1:
        malformed = [json.dumps(body)[:-9], body | {"prompt": [40]}, body | {"top_p": -1}, body | {"prompt": ""}]
        assert ask(address, "/v1/completions", malformed[number // 25 % 4])[0] == 400
        return None
    if number % 10 == 0:
        with closing(http.client.HTTPConnection(address)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(ENDLESS | {"prompt": prompt, "stream": True}))
            with connection.getresponse() as response:
                assert response.readline().startswith(b"data: ")
        return None
    status, text = ask(address, "/v1/completions", body)
    assert status == 200, text
    events = [each.removeprefix("data: ") for each in text.split("\n\n")[:-2]] if body["stream"] else [text]
    return "".join(json.loads(each)["choices"][0]["text"] for each in events)


@pytest.mark.thorough
def test_5000_requests(artifacts):
    with serving(*artifacts, "--cache-tokens=256") as (address, _), ThreadPoolExecutor(24) as pool:
        texts = [*pool.map(_send, [address] * 1000, range(1000))]
        early = metrics(address)
        texts += pool.map(_send, [address] * 4000, range(1000, 5000))
        eventually(address, f"dimc_running_generations{STEP}", 0)
        late = metrics(address)
    assert (late[f"dimc_cache_tokens{STEP}"], late[f"dimc_queue_length{STEP}"]) == (0, 0)
    assert late[f"dimc_preemptions_total{STEP}"] > 0
    growth = late["process_resident_memory_bytes"] - early["process_resident_memory_bytes"]
    print(f"memory grew by {growth / 1e6:.2f} MB, with {late[f'dimc_preemptions_total{STEP}']:.0f} preemptions")
    assert growth < 4e6
    pipeline = dimc.Pipeline(artifacts[0])
    finished = {number: text for number, text in enumerate(texts) if text is not None}
    assert len(finished) == 4300
    for number, text in finished.items():
        prompt, count, options = _request(number)
        assert text == pipeline.generate(prompt, max_new_tokens=count, **options), number
