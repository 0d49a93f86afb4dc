"""OpenAI's routes through its stock client, on tiny checkpoints. The word `wN` is the token N."""

import io
import json
import os
import re
import zlib

import numpy as np
import openai
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

import dimc
from dimc.cli import main
from tests.support.servers import ask, serving
from tests.support.tiny_checkpoints import AUDIO, TOKENS, recording, write_checkpoint

WORDS = [f"w{number}" for number in range(48)]
KEY = "a key"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
INNER = " ".join(WORDS[token] for token in TOKENS[0][1:-1])
EMBEDDING = np.mean(recording("bert")["results"]["hidden"][0], axis=0)


def compiled(folder):
    dimc.compile(folder).save(path := folder.with_suffix(".vmfb"))
    return path


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """It gives a pair one score."""
    recorded = recording("bert")
    recorded["shapes"] |= {"classifier.bias": [1], "classifier.weight": [1, 16]}
    folder = write_checkpoint(recorded, tmp_path_factory.mktemp("encoder") / "bert", id2label={0: "a"}, label2id={})
    (folder / "vocab.txt").write_text("\n".join(WORDS[:40]))
    special = {"cls_token": WORDS[TOKENS[0][0]], "sep_token": WORDS[TOKENS[0][-1]], "unk_token": "w0"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    return compiled(folder)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = write_checkpoint(recording("whisper"), tmp_path_factory.mktemp("speech") / "whisper")
    words = {"type": "WordLevel", "vocab": {word: number for number, word in enumerate(WORDS)}, "unk_token": "w0"}
    (folder / "tokenizer.json").write_text(json.dumps({"model": words, "pre_tokenizer": {"type": "WhitespaceSplit"}}))
    return compiled(folder)


@pytest.fixture(scope="module")
def address(encoder):
    limits = ["--max-texts=50", "--max-characters=3000", "--batch-tokens=64"]
    with serving(encoder, *limits, env=os.environ | {"DIMC_API_KEY": KEY}) as (address, _):
        yield address


def client_of(address, key=KEY):
    return openai.OpenAI(base_url=f"http://{address}/v1", api_key=key, max_retries=0)


@pytest.fixture
def client(address):
    with client_of(address) as client:
        yield client


def test_the_key_guards_all_but_health(address, client):
    assert [each.id for each in client.models.list()] == [client.models.retrieve("bert").id] == ["bert"]
    with client_of(address, "another") as stranger, pytest.raises(openai.AuthenticationError) as raised:
        stranger.embeddings.create(model="bert", input="w1")
    assert raised.value.code == "invalid_api_key"
    for path in ("/v2", "/metrics", "/v2/models/encode", "/v2/models/encode/config", "/v2/models/stats", "/v1/models"):
        assert (ask(address, path)[0], ask(address, path, **AUTHORIZED)[0]) == (401, 200)
    assert ask(address, "/v2/models/encode/infer", {}, Authorization="Bearer é")[0] == 401
    assert {ask(address, path)[0] for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/encode/ready")} == {
        200
    }


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 16, "user": "someone"}])
@pytest.mark.parametrize("input", [INNER, TOKENS[0].tolist(), [TOKENS[0].tolist()] * 2, ["w1", *[INNER] * 20]])
def test_embeddings(client, input, options):
    """The client asks for base64 unless it is told otherwise."""
    response = client.embeddings.create(model="bert", input=input, **options)
    np.testing.assert_allclose(response.data[-1].embedding, EMBEDDING, atol=1e-4)
    assert [each.index for each in response.data] == [*range(len(response.data))]
    assert response.usage.total_tokens == {1: 11, 2: 22, 21: 223}[len(response.data)]


@pytest.mark.parametrize(
    ("changes", "param", "message"),
    [
        ({"input": ""}, "input", "cannot be empty"),
        ({"input": []}, "input", "from 1 to 50 items"),
        ({"input": ["w1"] * 51}, "input", "from 1 to 50 items"),
        ({"input": "w1 " * 1001}, "input", "3000 characters"),
        ({"input": ["w1", [1]]}, "input", "a list of one of those"),
        ({"input": [TOKENS[0][0].item(), 99, TOKENS[0][-1].item()]}, None, "ids holds 99"),
        ({"input": [[15339, 1917]]}, "input", "not the tokens of bert.*check_embedding_ctx_length=False"),
        ({"input": [[5, 6]]}, "input", "not the tokens of bert"),
        ({"extra_body": {"truncate_prompt_tokens": 0}}, "truncate_prompt_tokens", "1 or more"),
        ({"dimensions": 17}, "dimensions", "from 1 to 16"),
        ({"encoding_format": "int8"}, "encoding_format", "base64"),
        ({"extra_body": {"normalize": True}}, "normalize", "no field"),
    ],
)
def test_bad_embedding_requests(client, changes, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as raised:
        client.embeddings.create(**{"model": "bert", "input": "w1"} | changes)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")


def test_a_long_text_is_cut_only_on_request(client, encoder):
    most = recording("bert")["files"]["config.json"]["max_position_embeddings"]
    words = [WORDS[number % 40] for number in range(most + 5)]
    fitting, long = " ".join(words[: most - 2]), " ".join(words[: most - 1])

    def embedded(input, client=client, **fields):
        return client.embeddings.create(model="bert", input=input, extra_body=fields).data[-1].embedding

    with pytest.raises(openai.BadRequestError, match=f"is {most} tokens, and input 1 has more") as raised:
        embedded([fitting, long])
    assert raised.value.code == "context_length_exceeded"
    whole = embedded(fitting)
    assert embedded(long, truncate=True) == embedded(" ".join(words), truncate_prompt_tokens=-1) == whole
    assert embedded(long, truncate_prompt_tokens=5) == embedded(" ".join(words[:3]))
    ids = TOKENS[0].tolist()
    assert embedded(ids, truncate_prompt_tokens=4) == embedded([*ids[:3], ids[-1]])
    with serving(encoder, "--truncate") as (address, _), client_of(address) as lenient:
        assert embedded(long, lenient) == whole
        with pytest.raises(openai.BadRequestError, match="has more"):
            embedded(long, lenient, truncate=False)


def test_what_the_server_lacks(client):
    with pytest.raises(openai.NotFoundError, match="there is bert") as raised:
        client.embeddings.create(model="other", input="w1")
    assert raised.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match="cannot transcribe"):
        client.audio.transcriptions.create(model="bert", file=b"")


def test_rerank(address, encoder):
    documents = ["w2 w2", "w7", "w30 w4 w9"]
    scores = [each["score"] for each in dimc.Pipeline(encoder).classify([("w1", each) for each in documents])]
    body = {"model": "bert", "query": "w1", "documents": [*documents[:2], {"text": documents[2]}]}
    answer = json.loads(ask(address, "/v1/rerank", body | {"top_n": 2, "return_documents": True}, **AUTHORIZED)[1])
    assert answer["results"] == [
        {"index": at, "relevance_score": pytest.approx(scores[at], 1e-5), "document": {"text": documents[at]}}
        for at in np.argsort(scores)[:0:-1]
    ]
    assert answer["usage"]["total_tokens"] == 3 * 4 + 6


def test_rerank_takes_the_fields_of_coheres_clients(address):
    def results(path, documents, **fields):
        body = {"model": "bert", "query": "w1", "documents": documents} | fields
        return json.loads(ask(address, path, body, **AUTHORIZED)[1])["results"]

    plain = results("/v1/rerank", ["w2 w30", "w7"])
    assert results("/v2/rerank", ["w2 w30 w4 w9", "w7"], max_tokens_per_doc=2, priority=0) == plain
    assert results("/v2/rerank", ["w2 w30", "w7"], max_tokens_per_doc=4096) == plain
    documents = [{"title": "w2", "body": "w30", "url": "w5"}, {"title": "", "body": "w7"}]
    ranked = results("/v1/rerank", documents, rank_fields=["title", "body"], return_documents=True)
    assert ranked == [each | {"document": documents[each["index"]]} for each in plain]


leaves = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=[]), max_size=3)
)
trees = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.just("text"), inner), max_leaves=5)
names = ["model", "input", "query", "documents", "top_n", "dimensions", "encoding_format", "return_documents", "user"]
names += ["truncate", "truncate_prompt_tokens", "rank_fields", "max_tokens_per_doc"]
BODIES = {"/v1/embeddings": {"input": "w1"}, "/v1/rerank": {"query": "w1", "documents": ["w2"]}}


@settings(max_examples=150)
@given(st.sampled_from([*BODIES]), st.dictionaries(st.sampled_from(names), trees, max_size=1))
def test_no_body_does_harm(address, path, changes):
    status, text = ask(address, path, {"model": "bert"} | BODIES[path] | changes, **AUTHORIZED)
    assert (status, "error" in json.loads(text)) in [(200, False), (400, True), (404, True)]


def wav(samples):
    soundfile.write(buffer := io.BytesIO(), samples, 16000, "FLOAT", format="WAV")
    return buffer.getvalue()


@pytest.mark.thorough
def test_transcriptions(encoder, whisper):
    pipeline = dimc.Pipeline(whisper)
    long = np.outer(np.resize([1, 0.1], 25), AUDIO[2]).ravel().astype(np.float32)  # A steady hiss would be skipped.
    with serving(encoder, whisper, "--max-audio-seconds=3") as (address, _), client_of(address) as client:

        def heard(samples=AUDIO[0], **options):
            return client.audio.transcriptions.create(**{"model": "whisper", "file": wav(samples)} | options)

        text = " ".join(WORDS[token] for token in recording("whisper")["results"]["tokens"][0])
        assert heard().text == heard(response_format="text", temperature=0).strip() == text
        assert [each.type for each in heard(stream=True)] == ["transcript.text.delta", "transcript.text.done"]
        assert [*heard(stream=True)][-1].text == text
        assert heard(long, language="de").text == pipeline.transcribe(long, language="de")

        *deltas, done = heard(long, language="de", stream=True)
        assert [each.delta for each in deltas] == [*pipeline.transcribe(long, language="de", stream=True)]
        assert len(deltas) == 3
        assert done.text == "".join(each.delta for each in deltas) == pipeline.transcribe(long, language="de")
        assert (
            heard(prompt="w5 w9", temperature=0.5).text
            == pipeline.transcribe(AUDIO[0], prompt="w5 w9", temperature=0.5)
            != text
        )
        assert heard(long, chunking_strategy="auto").text == pipeline.transcribe(long, batched=True)
        upload = {"files": {"file": wav(AUDIO[0])}, "options": {"headers": {"Content-Type": "multipart/form-data"}}}
        english = client.post("/audio/translations", cast_to=object, body={"model": "whisper"}, **upload)
        assert english["text"] == pipeline.transcribe(AUDIO[0], translate=True) != text
        words = heard(long, response_format="verbose_json", timestamp_granularities=["word"]).words
        expected = [word for each in pipeline.transcribe(long, words=True) for word in each["words"]]
        assert [each.to_dict() for each in words] == expected != []

        segments = pipeline.transcribe(long, timestamps=True, language="de")
        verbose = heard(long, response_format="verbose_json", language="de", timestamp_granularities=["segment"])
        assert (verbose.duration, verbose.language) == (2.5, "de")
        assert [{"start": each.start, "end": each.end, "text": each.text} for each in verbose.segments] == segments
        for number, each in enumerate(verbose.segments):
            own = " ".join(
                WORDS[token] for other in verbose.segments if other.seek == each.seek for token in other.tokens
            )
            assert (each.id, each.seek) == (number, 100 * number)
            assert each.temperature in (0, 0.2, 0.4, 0.6, 0.8, 1)
            assert each.compression_ratio == len(own) / len(zlib.compress(own.encode()))
            assert each.avg_logprob < 0 < each.no_speech_prob < 1
        subtitles = heard(long, response_format="srt", language="de")
        assert len(re.findall(r"^\d+\n00:00:0\d,\d{3} --> 00:00:0\d,\d{3}$", subtitles, re.M)) == len(segments)
        assert heard(long, response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> ")

        for options, message in [
            ({"samples": np.zeros(50_000)}, "longer than 3 s"),
            ({"file": b"no audio"}, "as WAV, FLAC"),
            ({"file": b""}, "it is empty"),
            ({"temperature": 1.5}, "from 0 to 1"),
            ({"temperature": "warm"}, "from 0 to 1"),
            ({"language": "xx"}, "no language"),
            ({"timestamp_granularities": ["word"]}, "only with the response_format verbose_json"),
            ({"include": ["logprobs"]}, "no field"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                heard(**options)
        for content_type in ("application/json", "multipart/form-data", "multipart/form-data; boundary=x"):
            assert ask(address, "/v1/audio/transcriptions", "{}", Content_Type=content_type)[0] == 400


def test_subtitles_from_the_command_line(whisper, tmp_path, monkeypatch, capsys):
    soundfile.write(path := tmp_path / "clip.wav", AUDIO[2], 16000, subtype="FLOAT")
    segments = dimc.Pipeline(whisper).transcribe(path, words=True, language="de", prompt="w5")

    def printed(format):
        options = [f"--audio={path}", "--language=de", "--prompt=w5", f"--format={format}"]
        monkeypatch.setattr("sys.argv", ["dimc", "run", str(whisper), *options])
        with pytest.raises(SystemExit, match="0"):
            main()
        return capsys.readouterr().out

    assert json.loads(printed("json")) == {"segments": segments}
    (cue,) = segments
    assert printed("vtt") == f"WEBVTT\n\n00:00:0{cue['start']:.3f} --> 00:00:0{cue['end']:.3f}\n{cue['text']}\n\n"
    assert printed("srt").startswith("1\n00:00:00,")


def test_fewer_dimensions(client):
    (own,) = client.embeddings.create(model="bert", input=INNER, dimensions=5).data
    np.testing.assert_allclose(own.embedding, EMBEDDING[:5], atol=1e-4)


def test_the_routes_of_text_embeddings_inference(address):
    def answer(path, **fields):
        status, body = ask(address, path, fields, **AUTHORIZED)
        assert status == 200, body
        return json.loads(body)

    np.testing.assert_allclose(answer("/embed", inputs=INNER), [EMBEDDING / np.linalg.norm(EMBEDDING)], atol=1e-4)
    np.testing.assert_allclose(answer("/embed", inputs=[INNER] * 2, normalize=False), [EMBEDDING] * 2, atol=1e-4)
    texts = ["w4 w5", "w6", "w7 w8 w9"]
    ranked = answer("/rerank", query="w3", texts=texts, return_text=True)
    cohere = answer("/v1/rerank", model="bert", query="w3", documents=texts)["results"]
    assert [(each["index"], each["text"]) for each in ranked] == [
        (each["index"], texts[each["index"]]) for each in cohere
    ]
    logits = np.array([each["score"] for each in answer("/rerank", query="w3", texts=texts, raw_scores=True)])
    np.testing.assert_allclose([each["score"] for each in ranked], 1 / (1 + np.exp(-logits)))
