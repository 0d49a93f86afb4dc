"""What agent frameworks ask of a chat model, through the stock clients, which validate each answer strictly."""

import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from langchain_openai import ChatOpenAI

import dimc
from tests.pipeline.agents import HELLO, TEMPLATES, TOOLS, write_agent
from tests.support.servers import ask, metrics, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The client says so of completions.

NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
ASKED = {"model": "agent", "seed": 1, "extra_body": NO_THOUGHT}
WEATHER = {"type": "function", "function": {"name": "weather"}}


class Verdict(pydantic.BaseModel):
    """What to make of it."""

    model_config = pydantic.ConfigDict(extra="forbid")
    mood: Literal["good", "bad"]
    is_sure: bool


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    dimc.compile(write_agent(folder / "checkpoint", TEMPLATES["thinking"])).save(folder / "agent.vmfb")
    return folder / "agent.vmfb"


@pytest.fixture(scope="module")
def address(artifact):
    with serving(artifact) as (address, _):
        yield address


@pytest.fixture
def client(address):
    with openai.OpenAI(
        base_url=f"http://{address}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    ) as own:
        yield own


def test_parse(client):
    completion = client.chat.completions.parse(**ASKED, messages=HELLO, response_format=Verdict, n=2)
    assert all(isinstance(each.message.parsed, Verdict) for each in completion.choices)
    earlier = completion.choices[0].message.model_dump(warnings=False)
    with client.chat.completions.stream(**ASKED, messages=[*HELLO, earlier], response_format=Verdict) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Verdict)
    for own in ({"guided_choice": ["a"]}, {"structured_outputs": {"regex": "a"}, "ignore_eos": True}):
        assert client.completions.create(model="agent", prompt="b", extra_body=own).choices[0].text == "a"


def test_a_tools_round_trip(client):
    (choice,) = client.chat.completions.create(**ASKED, messages=HELLO, tools=TOOLS, tool_choice=WEATHER).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    chunks = client.chat.completions.create(**ASKED, messages=HELLO, tools=TOOLS, tool_choice=WEATHER, stream=True)
    (streamed,) = (each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ())
    assert (streamed.index, streamed.function.arguments) == (0, call.function.arguments)
    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    later = client.chat.completions.create(**ASKED, messages=messages, tools=TOOLS, max_tokens=3)
    assert later.usage.prompt_tokens > len(json.dumps(TOOLS)) / 2 + len(call.function.arguments) / 2


def test_thoughts_have_their_own_field(client):
    opened = {"model": "agent", "seed": 0, "max_tokens": 9, "extra_body": {"chat_template_kwargs": {"opens": True}}}
    message = client.chat.completions.create(**opened, messages=HELLO).choices[0].message
    deltas = [each.choices[0].delta for each in client.chat.completions.create(**opened, messages=HELLO, stream=True)]
    assert (
        "".join(getattr(each, "reasoning_content", "") for each in deltas)
        == message.reasoning_content
        == message.reasoning
    )
    assert (message.content, bool(message.reasoning)) == ("", True)


def test_logprobs_of_a_chat(client):
    asked = ASKED | {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "response_format": Verdict}
    (choice,) = client.chat.completions.parse(**asked).choices
    assert bytes(byte for each in choice.logprobs.content for byte in each.bytes).decode() == choice.message.content
    assert all(
        each.logprob <= each.top_logprobs[0].logprob >= each.top_logprobs[1].logprob for each in choice.logprobs.content
    )
    with client.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].logprobs.content == choice.logprobs.content


@pytest.mark.parametrize("new_tokens", [0, 1])
def test_an_echoed_prompt_is_scored(address, artifact, new_tokens):
    text = "a ö cat"
    asked = {"model": "agent", "prompt": text, "echo": True, "logprobs": 1, "max_tokens": new_tokens, "temperature": 0}
    answer = json.loads(ask(address, "/v1/completions", asked)[1])
    scores = answer["choices"][0]["logprobs"]
    expected = [each["logprob"] for each in dimc.Pipeline(artifact).score(text)]
    assert scores["token_logprobs"][: len(expected) + 1] == [None, *expected]
    assert len(scores["tokens"]) == answer["usage"]["total_tokens"] == len(expected) + 1 + new_tokens
    assert scores["text_offset"] == [0, 1, 2, 3, 3, 7][: len(scores["tokens"])]
    assert all(
        top[token] == own
        for token, own, top in [*zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True)][
            1:
        ]
    )
    events = ask(address, "/v1/completions", asked | {"stream": True})[1].split("data: ")[1:-1]
    streamed = [json.loads(each)["choices"][0]["logprobs"] or {"token_logprobs": []} for each in events]
    np.testing.assert_equal([own for each in streamed for own in each["token_logprobs"]], scores["token_logprobs"])


def test_responses(client):
    asked = {"model": "agent", "extra_body": NO_THOUGHT | {"seed": 1}}
    parsed = client.responses.parse(**asked, instructions="Be brief.", input="Hello", text_format=Verdict)
    with client.responses.stream(**asked, instructions="Be brief.", input="Hello", text_format=Verdict) as stream:
        assert "".join(each.delta for each in stream if each.type == "response.output_text.delta") == parsed.output_text
        assert stream.get_final_response().output_parsed == parsed.output_parsed
    tools = [{"type": "function", "strict": False, **TOOLS[0]["function"]}]
    with client.responses.stream(
        **asked, input=HELLO, tools=tools, tool_choice={"type": "function", "name": "weather"}
    ) as stream:
        (call,) = stream.get_final_response().output
    history = [*HELLO, call.model_dump(), {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}]
    later = client.responses.create(**asked, input=history, tools=tools, max_output_tokens=2, top_logprobs=1)
    assert (later.status, later.usage.output_tokens) == ("incomplete", 2)
    thinking = client.responses.create(
        model="agent", input="a", max_output_tokens=5, extra_body={"chat_template_kwargs": {"opens": True}, "seed": 0}
    )
    assert (thinking.output[0].type, thinking.usage.output_tokens_details.reasoning_tokens) == ("reasoning", 5)
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        client.responses.create(model="agent", input="a", previous_response_id=later.id)


@pytest.mark.parametrize("uses_responses", [False, True])
def test_langchain(address, uses_responses):
    model = ChatOpenAI(
        model="agent",
        base_url=f"http://{address}/v1",
        api_key="none",
        extra_body=NO_THOUGHT,
        use_responses_api=uses_responses,
    )
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Verdict, method=method).invoke("Hello"), Verdict)
    message = model.bind_tools([Verdict], tool_choice="Verdict").invoke("Hello")
    (call,) = message.tool_calls
    Verdict(**call["args"])
    history = [("user", "Hello"), message, {"role": "tool", "content": "Noted", "tool_call_id": call["id"]}]
    assert model.bind_tools([Verdict]).invoke(history, max_tokens=16).usage_metadata["output_tokens"] > 0


def test_tokens_health_and_metrics(address):
    counted = json.loads(ask(address, "/tokenize", {"prompt": "the cat", "return_token_strs": True})[1])
    assert (counted["token_strs"], counted["count"], counted["max_model_len"]) == (["the", " cat"], 2, 2048)
    tokens = json.loads(ask(address, "/tokenize", {"model": "agent", "messages": HELLO})[1])["tokens"]
    assert json.loads(ask(address, "/detokenize", {"tokens": tokens})[1]) == {
        "prompt": "<|user|>Hello</s><|assistant|>"
    }
    assert [ask(address, "/detokenize", {"tokens": [each]})[0] for each in (-1, 10**6)] == [400, 400]
    assert ask(address, "/health")[0] == 200
    assert {name.partition('model="')[2].partition('"')[0] for name in metrics(address)} <= {"agent", ""}
