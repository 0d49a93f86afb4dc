"""`dimc serve`, as a process that the tests start on a free port of this machine."""

import gzip
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from time import sleep

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient import http as triton

import dimc
import dimc.frontend as rf
from tests.support.servers import ask, serving
from tests.support.suite import Suite, assert_rows, batch, floats, ints, time

feat = rf.Dim(2, name="feat")
vocab = rf.Dim(3, name="vocab")
embedding = rf.Embedding(vocab, feat)
suite = Suite(embedding)
TABLE = suite.weights["weight"]


@suite.export
def embed(ids=ints(batch, time, sparse_dim=vocab), scale=floats()):
    return {"frames": embedding(ids) * scale, "is_long": time.get_size_tensor() > 1}


@suite.export
def slow(steps=ints()):
    return rf.while_loop(lambda count: count < steps, lambda count: count + 1, 0)


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    dimc.compile(suite.exports, weights=suite.weights).save(path := tmp_path_factory.mktemp("serve") / "model.vmfb")
    return path


@pytest.fixture(scope="module")
def address(artifact):
    with serving(artifact, "--max-body-bytes=100000", "--max-tokens=50") as (address, _):
        yield address


def request(**changes):
    ids = {"name": "ids", "datatype": "INT32", "shape": [2, 2], "data": [[0, 2], [1, 9]]} | changes
    others = [("time", "INT64", [2], [2, 1]), ("scale", "FP32", [], [2])]
    return {"inputs": [ids, *(dict(zip(["name", "datatype", "shape", "data"], each, strict=True)) for each in others)]}


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["vulkan", "cuda"], indirect=True)
def test_it_serves_from_a_gpu(backend, tmp_path):
    dimc.compile(suite.exports, target=backend, weights=suite.weights).save(path := tmp_path / "model.vmfb")
    with serving(path) as (address, _), ThreadPoolExecutor(4) as clients:
        answers = list(clients.map(lambda _: ask(address, "/v2/models/embed/infer", request()), range(8)))
    for status, text in answers:
        assert status == 200
        outputs = {each["name"]: each["data"] for each in json.loads(text)["outputs"]}
        assert_rows(outputs["frames"], np.ravel([TABLE[[0, 2]] * 2, [TABLE[1] * 2, [0, 0]]]))
        assert outputs["frames.lengths"] == [2, 1]


@pytest.mark.parametrize("binary", [False, True])
def test_the_stock_client(address, binary):
    arrays = {"ids": np.array([[0, 2], [1, 9]]), "time": np.array([2, 1], "int32"), "scale": np.array([2], "float32")}
    inputs = [triton.InferInput(name, list(x.shape), triton.np_to_triton_dtype(x.dtype)) for name, x in arrays.items()]
    for entry, array in zip(inputs, arrays.values(), strict=True):
        entry.set_data_from_numpy(array, binary)
    with triton.InferenceServerClient(address) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("embed", "1")
        assert not client.is_model_ready("other")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data", "model_configuration", "statistics"]
        described = client.get_model_metadata("embed")
        assert described["outputs"][0] == {"name": "frames", "datatype": "FP32", "shape": [-1, -1, 2]}
        outputs = [triton.InferRequestedOutput(each["name"], binary) for each in described["outputs"]]
        for options in ({"outputs": outputs}, {"request_compression_algorithm": "gzip"}):
            result = client.infer("embed", inputs, request_id="7", **options)
            assert result.get_response()["id"] == "7"
            np.testing.assert_array_equal(result.as_numpy("frames"), [TABLE[[0, 2]] * 2, [TABLE[1] * 2, [0, 0]]])
            assert result.as_numpy("frames.lengths").tolist() == [2, 1]
            assert result.as_numpy("is_long").tolist() == [True, False]
        with pytest.raises(triton.InferenceServerException, match="needs the input scale"):
            client.infer("embed", inputs[:2])
        config = client.get_model_config("embed")
        assert config["max_batch_size"] == 0
        assert config["input"][0] == {"name": "ids", "data_type": "TYPE_INT32", "dims": [-1, -1]}
        (stats,) = client.get_inference_statistics("embed")["model_stats"]
        assert stats["inference_count"] == stats["inference_stats"]["success"]["count"] >= 2
        assert stats["inference_stats"]["fail"]["count"] >= 1
        assert [each["name"] for each in client.get_inference_statistics()["model_stats"]] == ["embed", "slow"]
    metrics = ask(address, "/metrics")[1]
    assert all(f'dimc_requests_total{{code="{code}",model="embed"}}' in metrics for code in (200, 400))


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        (request(data=[0, 3, 0, 0]), {}, 400, "ids holds 3"),
        (request(data=[0, 0.5, 0, 0]), {}, 400, "which is not INT32"),
        (request(data=[0, 2**40, 0, 0]), {}, 400, "does not fit in INT32"),
        (request(data=[0]), {}, 400, "has 1 values"),
        (request(shape=[2**62, 0], data=[]), {}, 400, "more than the 50 tokens"),
        (request(name="idz"), {}, 400, "did you mean 'ids'"),
        (request(datatype="BYTES"), {}, 400, "is not one of BOOL"),
        (request(parameters={"binary_data_size": 16}), {}, 400, "and 0 follow"),
        (request() | {"outputs": [{"name": "x"}]}, {}, 400, "has no output"),
        (request(), {"Inference_Header_Content_Length": "-1"}, 400, "within the body"),
        ("[" * 50_000, {}, 400, "nested more than 32 deep"),
        (b"\xff", {}, 400, "not JSON"),
        ("", {"Content_Length": "100001"}, 413, "100000 bytes"),
        (iter([b" " * 60_000] * 2), {}, 413, "100000 bytes"),
        (gzip.compress(b" " * 10**7, mtime=0), {"Content_Encoding": "gzip"}, 413, "100000 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests(address, body, headers, status, message):
    got, text = ask(address, "/v2/models/embed/infer", body, **headers)
    assert got == status
    assert message in json.loads(text)["error"]


leaves = st.none() | st.booleans() | st.integers() | st.integers(-1, 3) | st.floats() | st.text(max_size=3)
names = st.sampled_from(
    ["name", "datatype", "shape", "data", "parameters", "binary_data_size", "inputs", "outputs", "id"]
)
trees = st.recursive(
    leaves | st.sampled_from(["FP16", "BOOL", "UINT64"]),
    lambda inner: st.lists(inner) | st.dictionaries(names, inner),
    max_leaves=8,
)
changes = st.dictionaries(names, trees, max_size=2)


@given(changes, changes, st.none() | st.tuples(st.integers(0, 250), st.binary(max_size=4)))
def test_no_body_does_harm(address, inner, outer, damage):
    body = json.dumps(request(**inner) | outer).encode()
    body = body[: damage[0]] + damage[1] + body[damage[0] + 1 :] if damage else body
    status, text = ask(address, "/v2/models/embed/infer", body)
    assert (status, "error" in json.loads(text)) in [(200, False), (400, True)]


@pytest.mark.thorough
def test_a_full_queue_is_refused_and_accepted_requests_survive_sigterm(artifact):
    body = {"inputs": [{"name": "steps", "datatype": "INT32", "shape": [], "data": [30_000]}]}
    with serving(artifact, "--max-queue=1") as (address, process), ThreadPoolExecutor(2) as pool:
        answers = []
        for metric in ('dimc_calls_total{model="slow"} 1', 'dimc_queue_length{model="slow"} 1'):
            answers.append(pool.submit(ask, address, "/v2/models/slow/infer", body))
            while metric not in ask(address, "/metrics")[1] and not answers[-1].done():
                sleep(0.005)
        assert ask(address, "/v2/models/slow/infer", body)[0] == 503
        process.send_signal(signal.SIGTERM)
        assert [json.loads(answer.result()[1])["outputs"][0]["data"] for answer in answers] == [[30_000]] * 2
        process.wait()


def test_a_port_that_is_taken(artifact):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "dimc", "serve", artifact, f"--port={taken.getsockname()[1]}"]
        assert subprocess.run(command, capture_output=True, text=True, check=False).stderr.startswith(
            "error: cannot listen"
        )
