"""No request can take the server down: not an endless one, a huge one, or one whose client stalls or leaves."""

import asyncio
import json
import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.errors import DeviceError
from dimc.runtime.devices.hal import call_failure
from dimc.serve.converting import converting
from dimc.serve.served import ServedArtifact, ServedFunction
from tests.support.servers import ask, serving
from tests.support.suite import Suite, batch, floats, ints

suite = Suite()


@suite.export
def count(n=ints()):
    """It never ends for an odd number."""
    return rf.while_loop(lambda count: count != n, lambda count: count + 2, 0)


@suite.export
def outer(x=floats(batch)):
    return rf.combine_bc(x, "*", rf.replace_dim(x, in_dim=batch)[0])


@suite.export
def double(x=floats(batch)):
    return x * 2


@pytest.fixture(scope="module")
def artifact(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("overload") / "model.vmfb"
    dimc.compile(suite.exports, target=getattr(request, "param", "cpu")).save(path)
    return path


also_on_xla = pytest.mark.parametrize("artifact", ["cpu", "xla"], indirect=True)


def body(name, datatype, data):
    tensor = {"name": name, "datatype": datatype, "shape": [len(data)], "data": data}
    return json.dumps({"inputs": [tensor]}).encode()


def counted(address, n, **options):
    return ask(address, "/v2/models/count/infer", body("n", "INT32", [n]), **options)


def sent(address, function, contents):
    connection = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), 30)
    head = f"POST /v2/models/{function}/infer HTTP/1.1\r\nHost: x\r\nContent-Length: {len(contents)}\r\n\r\n"
    connection.sendall(head.encode() + contents)
    return connection


def children(process):
    return [*map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())]


def wait_for_metric(address, line):
    deadline = time.monotonic() + 30
    while line not in ask(address, "/metrics")[1]:
        assert time.monotonic() < deadline, line
        time.sleep(0.01)


@also_on_xla
def test_a_client_that_leaves_cancels_its_request(artifact):
    with serving(artifact) as (address, _):
        with sent(address, "count", body("n", "INT32", [1])):
            wait_for_metric(address, 'dimc_calls_total{model="count"} 1')
            with sent(address, "count", body("n", "INT32", [3])):
                wait_for_metric(address, 'dimc_queue_length{model="count"} 1')
            wait_for_metric(address, 'dimc_queue_length{model="count"} 0')
        assert json.loads(counted(address, 4)[1])["outputs"][0]["data"] == [4]
        metrics = ask(address, "/metrics")[1]
        assert 'dimc_calls_total{model="count"} 1' in metrics
        assert 'dimc_requests_total{code="499",model="count"} 2' in metrics


def test_a_deadline_and_clients_that_stall(artifact):
    with serving(artifact, "--request-timeout=3", "--stall-timeout=1") as (address, _):
        assert counted(address, 1) == (504, '{"error": "the request did not end within 3 s"}')
        assert counted(address, 2)[0] == ask(address, "/v2/health/ready")[0] == 200
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), 30) as silent:
            silent.sendall(b"POST /v2/models/count/infer HTTP/1.1\r\nHo")
            assert silent.recv(1) == b""
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), 30) as endless:
            endless.sendall(b"GET /v2 HTTP/1.1\r\nHost: " + b"x" * 2**16)
            assert endless.recv(12) == b"HTTP/1.1 400"
        binary = json.loads(body("x", "FP32", [1] * 4000)) | {"parameters": {"binary_data_output": True}}
        with sent(address, "outer", json.dumps(binary).encode()) as idle_reader:
            assert idle_reader.recv(12) == b"HTTP/1.1 200"
            time.sleep(4)
            received = 0
            while piece := idle_reader.recv(2**20):
                received += len(piece)
            assert received < 4 * 4000**2


@also_on_xla
def test_sigterm_ends_an_endless_call(artifact):
    with (
        serving(artifact, "--shutdown-timeout=0.5", is_quiet=False) as (address, process),
        ThreadPoolExecutor() as pool,
    ):
        answer = pool.submit(counted, address, 1)
        wait_for_metric(address, 'dimc_calls_total{model="count"} 1')
        process.terminate()
        assert (answer.result()[0], process.wait(30)) == (503, 0)


def test_more_sigterms_do_not_spoil_the_exit(artifact):
    with serving(artifact, is_quiet=False) as (_, process):
        while process.poll() is None:
            process.terminate()
            time.sleep(0.002)
        assert process.returncode == 0


def test_much_json_is_read_and_written_in_another_process(artifact):
    numbers = np.arange(400_000)
    with serving(artifact) as (address, process):
        status, text = ask(address, "/v2/models/double/infer", body("x", "FP32", numbers.tolist()))
        assert (status, json.loads(text)["outputs"][0]["data"]) == (200, (numbers * 2).tolist())
        status, text = ask(address, "/v2/models/double/infer", body("x", "FP32", [*numbers.tolist(), "a"]))
        assert (status, json.loads(text)) == (400, {"error": 'x holds "a", which is not FP32'})
        assert len(children(process)) == 1


def test_a_process_for_json_that_stalls_or_dies_is_replaced(artifact):
    large = body("x", "FP32", [0.5] * 400_000)
    with serving(artifact, "--request-timeout=8") as (address, process):
        assert ask(address, "/v2/models/double/infer", large)[0] == 200
        (stalled,) = children(process)
        os.kill(stalled, signal.SIGSTOP)
        assert ask(address, "/v2/models/double/infer", large)[0] == 504
        assert ask(address, "/v2/models/double/infer", large)[0] == 200
        (idle,) = children(process)
        assert idle != stalled
        os.kill(idle, signal.SIGKILL)
        with os.fdopen(os.pidfd_open(idle)) as ended:
            assert select.select([ended], [], [], 30)[0]
        assert ask(address, "/v2/models/double/infer", large)[0] == 200


def test_a_process_that_dies_of_its_json_ran_out_of_memory():
    with pytest.raises(MemoryError):
        asyncio.run(converting(2**30, signal.raise_signal, signal.SIGKILL))


def test_running_out_of_memory_is_the_servers_fault(artifact):
    with serving(artifact, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))) as (address, _):
        status, text = ask(address, "/v2/models/outer/infer", body("x", "FP32", [1] * 60_000))
        assert (status, "out of memory" in text) == (500, True)
        assert ask(address, "/v2/models/outer/infer", body("x", "FP32", [1]))[0] == 200
        assert ask(address, "/v2/health/ready")[0] == 200


def test_a_lost_device_is_not_ready(artifact, monkeypatch):
    lost = RuntimeError("queue.c:12: INTERNAL; VK_ERROR_DEVICE_LOST; while invoking")
    with dimc.Batcher(dimc.load(artifact).double) as batcher:
        function = ServedFunction(batcher)
        served = ServedArtifact("model", 0, {"double": function}, None, 1)

        def fail(_):
            raise call_failure("double", "the GPU", lost)

        with monkeypatch.context() as patch, pytest.raises(DeviceError):
            patch.setattr(batcher, "_run", fail)
            function(x=[1])
        assert served.why_not_ready(1) == "double failed: VK_ERROR_DEVICE_LOST"
        assert function(x=[1])["output"].tolist() == [2]
        assert served.why_not_ready(1) is None


def test_functions_of_one_name_go_by_their_artifacts(artifact):
    other = shutil.copy(artifact, artifact.with_name("other.vmfb"))
    with serving(artifact, other) as (address, _):
        assert [each["name"] for each in json.loads(ask(address, "/v2/repository/index")[1])][::3] == [
            "model.count",
            "other.count",
        ]
        assert ask(address, "/v2/models/other.double/infer", body("x", "FP32", [1]))[0] == 200
        assert ask(address, "/v2/models/double")[0] == 404


@pytest.mark.parametrize(
    ("options", "message"), [(["--api-key="], "the API key is empty"), (["elsewhere/model.vmfb"], "those must differ")]
)
def test_bad_options(artifact, options, message):
    command = [sys.executable, "-m", "dimc", "serve", artifact, *options]
    assert message in subprocess.run(command, capture_output=True, text=True, check=False, timeout=60).stderr
