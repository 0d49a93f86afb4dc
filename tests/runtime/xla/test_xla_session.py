"""An xla artifact, loaded: its buckets, its state, its caches and its meshes."""

import functools
import json
import logging
import subprocess
import sys

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.runtime.xla.buffers import bucket
from tests.frontend import test_caches
from tests.models import test_families
from tests.support import streaming
from tests.support.servers import ask, serving
from tests.support.suite import assert_rows, batch, floats, load, random_rows, time
from tests.support.tiny_checkpoints import TOKENS, text_of, write_chat_checkpoint

feat = rf.Dim(6, name="feat")
total = dimc.export({"x": floats(batch, time)})(lambda x: rf.reduce_sum(x, axis=time))


@pytest.mark.fast
def test_buckets():
    assert all(bucket(size) >= max(size, 1) for size in range(600))
    assert len({*map(bucket, range(65))}) * len({*map(bucket, range(513))}) == 40
    assert [bucket(size, most=100) for size in (3, 65, 100, 120)] == [4, 100, 100, 120]


@pytest.mark.thorough
def test_a_thousand_shapes_take_few_compiles(caplog):
    function = load(dimc.compile(total, target="xla")).forward
    generator = np.random.default_rng(0)
    with caplog.at_level(logging.INFO, "dimc.runtime.xla"):
        for _ in range(1000):
            rows, width = np.rint(2 ** generator.uniform(0, [6, 9])).astype(int)
            lengths = generator.integers(0, width + 1, rows)
            assert function(x=np.ones((rows, width)), time=lengths)["output"].tolist() == lengths.tolist()
    assert 30 <= sum("compiling forward" in each for each in caplog.messages) <= 40


def test_devices_and_external_weights(tmp_path):
    layer = rf.Linear(feat, feat, with_bias=False)
    export = dimc.export({"x": floats(batch, feat)}, model=layer)(lambda x: layer(x))
    dimc.compile(export, target="xla", weights={"weight": np.eye(6) * 2}, external_weights=True).save(tmp_path / "m")
    function = dimc.load(tmp_path / "m", device="xla:0").forward
    once = function(x=np.ones((3, 6))).on_device("output")
    assert function(x=once)["output"].tolist() == [[4] * 6] * 3
    with pytest.raises(dimc.DimcError, match="built for xla and cannot run on 'cuda'"):
        dimc.load(tmp_path / "m", device="cuda")
    with pytest.raises(dimc.DimcError, match="no usable xla device"):
        dimc.load(tmp_path / "m", device="xla:99")


@pytest.mark.parametrize("options", [{}, {"mesh": "all:4", "layout": "feat:all"}])
def test_state_is_written_only_by_calls_that_succeed_and_can_be_saved(options, tmp_path):
    model = rf.Module()
    model.sum = rf.Parameter([feat])

    @dimc.export({"x": floats(batch, feat)}, model=model)
    def add(x):
        model.sum.assign(model.sum + rf.reduce_sum(x, axis=batch))
        rf.assert_(x >= 0, "a negative number")
        return model.sum + 0

    artifact = dimc.compile(add, target="xla", weights={"sum": np.zeros(6)}, **options)
    first = load(artifact)
    x = np.arange(12.0).reshape(2, 6)
    first.add(x=x)
    with pytest.raises(dimc.DimcError, match="add failed: a negative number"):
        first.add(x=-x)
    dimc.save_state(first, tmp_path / "state")
    dimc.restore_state(second := load(artifact), tmp_path / "state")
    assert second.add(x=x)["output"].tolist() == (2 * x.sum(0)).tolist()


@functools.cache
def with_caches():
    return load(dimc.compile(streaming.EXPORTS, target="xla"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "check",
    [
        test_caches.check_conformer,
        test_caches.test_a_frame_at_a_time,
        test_caches.test_a_plain_call_begins_and_ends_its_streams,
        test_caches.test_a_call_that_fails_changes_no_stream,
        test_caches.test_the_max_of_a_cache,
    ],
)
def test_streams(check):
    check(with_caches())


@pytest.mark.thorough
def test_a_pool_is_updated_in_place():
    streams = dimc.Streams(with_caches().last_marks)
    stream = streams.open()
    places = set()
    for mark in range(4):
        streams([stream], mark=[mark])
        places.add(streams._pools._pools.arrays[0]._contents.placed.unsafe_buffer_pointer())
    assert len(places) == 1


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("mesh", "layout"), [("all:2", "batch:all"), ("all:3", "time:all"), ("a:2,b:2", "batch:a,feat:b")]
)
def test_on_a_mesh(mesh, layout):
    @dimc.export({"x": floats(batch, time, feat)})
    def mixed(x):
        earlier = rf.shift_right(x, axis=time, pad_value=0.0)
        return rf.cumsum(earlier, spatial_dim=time) + rf.reduce_max(x, axis=feat) + rf.reduce_sum(x, axis=time)

    rows = random_rows([7, 1, 4], 6)
    result = load(dimc.compile(mixed, target="xla", mesh=mesh, layout=layout)).mixed(x=rows)
    assert_rows(result.rows("output"), [x.cumsum(0) - x + x.max(1, keepdims=True) + x.sum(0) for x in rows])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["bert", "qwen2", "t5"])
def test_checkpoints(name, tmp_path):
    test_families.check(name, tmp_path, lambda folder: load(dimc.compile(folder, target="xla")))


@pytest.mark.thorough
def test_a_pipeline_finds_its_assets(tmp_path):
    folder = write_chat_checkpoint(tmp_path / "gpt2")
    dimc.compile(folder, target="xla").save(tmp_path / "model.xla")
    wanted = dimc.interpret(folder).generate(prompt=TOKENS[:1], max_new_tokens=3).rows("tokens")[0]
    text = dimc.Pipeline(tmp_path / "model.xla").generate(text_of(TOKENS[0]), max_new_tokens=3)
    assert text.strip() == text_of(wanted)


@pytest.mark.thorough
def test_the_server(tmp_path):
    dimc.compile(total, target="xla").save(tmp_path / "total.xla")
    inputs = [
        {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]},
        {"name": "time", "datatype": "INT32", "shape": [2], "data": [2, 1]},
    ]
    with serving(tmp_path / "total.xla") as (address, _):
        status, body = ask(address, "/v2/models/forward/infer", {"inputs": inputs})
    assert (status, json.loads(body)["outputs"][0]["data"]) == (200, [3, 3])


@pytest.mark.thorough
def test_the_commands(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "dimc", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    (tmp_path / "model.py").write_text(
        "import dimc, dimc.frontend as rf\n"
        "forward = dimc.export({'x': dimc.Spec([rf.batch_dim], 'float32')})(lambda x: x + 1)"
    )
    np.save(tmp_path / "x.npy", np.float32([1, 2]))
    run("compile", "model.py", "--target=xla")
    assert "format   5 (StableHLO 1.7.0)" in run("inspect", "model.xla")
    run("run", "model.xla", "--input=x=x.npy", "-o", "out.npz")
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["output"].tolist() == [2, 3]
    assert "agree" in run("check", "model.py", "--target=xla")
