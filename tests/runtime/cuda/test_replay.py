"""What a call asks of the driver, by the simulator's log."""

import functools
import gc

import numpy as np
import pytest
from cuda.bindings import driver

import dimc
import dimc.frontend as rf
from dimc.runtime.plans import queue
from tests.support import reference
from tests.support.matrix import exhaustive
from tests.support.suite import Suite, assert_rows, batch, floats, ints, load, random_rows, time
from tests.support.tiny_checkpoints import recording, write_checkpoint
from tools import cudasim

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("simulator")]
LAYERS = 3
vocab = rf.Dim(50, name="vocab")
places = rf.Dim(200, name="places")
feat = rf.Dim(32, name="feat")
heads = rf.Dim(2, name="heads")
head = rf.Dim(16, name="head")
inner = rf.Dim(64, name="inner")


def bare_layer():
    layer = rf.Module()
    for name in ("query", "key", "value"):
        setattr(layer, name, rf.Parameter([feat, heads, head]))
    layer.out = rf.Parameter([heads, head, feat])
    layer.up = rf.Parameter([feat, inner])
    layer.down = rf.Parameter([inner, feat])
    return layer


net = rf.Module()
net.words = rf.Parameter([vocab, feat])
net.places = rf.Parameter([places, feat])
net.layers = rf.ModuleList([bare_layer() for _ in range(LAYERS)])
suite = Suite(net)


def normed(x):
    centred = x - rf.reduce_mean(x, axis=feat)
    return centred * rf.rsqrt(rf.reduce_mean(centred * centred, axis=feat) + 1e-5)


@suite.export
def encode(ids=ints(batch, time, sparse_dim=vocab)):
    """An encoder that names none of the library's layers."""
    x = rf.gather(net.words, indices=ids, axis=vocab)
    x = normed(x + rf.gather(net.places, indices=rf.range_over_dim(time), axis=places))
    for layer in net.layers:
        query, key, value = (rf.matmul(x, each, reduce=feat) for each in (layer.query, layer.key, layer.value))
        key, keys = rf.replace_dim(key, in_dim=time)
        value, _ = rf.replace_dim(value, in_dim=time, out_dim=keys)
        weights = rf.softmax(rf.matmul(query, key, reduce=head) / 4, axis=keys)
        x = normed(x + rf.matmul(rf.matmul(weights, value, reduce=keys), layer.out, reduce=[heads, head]))
        x = normed(x + rf.matmul(rf.relu(rf.matmul(x, layer.up, reduce=feat)), layer.down, reduce=inner))
    return {"hidden": x, "pooled": rf.reduce_mean(x, axis=time)}


def encode_in_numpy(ids):
    def norm(x):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)

    x = norm(suite.weights["words"][ids] + suite.weights["places"][: len(ids)])
    for number in range(LAYERS):
        weights = {name.rpartition(".")[2]: each for name, each in suite.weights.items() if f".{number}." in name}
        attended = reference.attention(*(np.tensordot(x, weights[name], 1) for name in ("query", "key", "value")))
        x = norm(x + np.tensordot(attended, weights["out"], 2))
        x = norm(x + np.maximum(x @ weights["up"], 0) @ weights["down"])
    return x


@suite.export
def halve(x=floats(batch)):
    return rf.while_loop(lambda x: rf.reduce_any(x > 1, axis=batch), lambda x: x / 2, x)


@suite.export
def positive(x=floats(batch, time)):
    return rf.exp(rf.masked_select(x, mask=x > 0, dims=[time])[0])


@suite.export
def counted(n=ints()):
    return rf.range_over_dim(rf.Dim(n * n, name="squares")) * 2


@functools.cache
def compiled(precision):
    return dimc.compile(suite.exports, target="cuda", weights=suite.weights, precision=precision)


@pytest.fixture
def model():
    return load(compiled("float32"))


def token_rows(*lengths):
    return [np.random.default_rng([number, length]).integers(3, 30, length) for number, length in enumerate(lengths)]


def logged(function, **inputs):
    with cudasim.recording() as log:
        result = function(**inputs)
        dict(result)
    return log, result


def assert_replays(function, layers):
    """Both calls have four rows, of at most 16 and together at most 32 tokens. Returns the second's rows and result."""
    dict(function(ids=token_rows(11, 2, 6, 1)))
    ids = token_rows(3, 15, 9)
    log, result = logged(function, ids=ids)
    assert (len(log.graphs), log.waits, log.of("allocate", "free")) == (1, 1, [])
    tables = sum("distances" in each["kernel"] for each in log.launches)  # All layers share a bias by distance.
    assert tables <= 1 and len(log.launches) - tables <= 7 * layers + 6
    return ids, result


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 5e-5), ("float16", 0.06)])
def test_an_encoder_of_bare_ops_is_one_graph(precision, tolerance):
    ids, result = assert_replays(load(compiled(precision)).encode, LAYERS)
    expected = [*map(encode_in_numpy, ids)]
    assert_rows(result.rows("hidden"), expected, tolerance)
    assert_rows(result["pooled"], [row.mean(0) for row in expected], tolerance)


@pytest.mark.parametrize("name", ["bert", "mpnet"])
def test_the_encoder_of_a_checkpoint_is_one_graph(name, tmp_path):
    folder = write_checkpoint(recording(name), tmp_path)
    model = load(dimc.compile(folder, target="cuda", precision="float16", arch="sm_80"))
    assert_replays(model.encode, recording(name)["files"]["config.json"]["num_hidden_layers"])


def test_a_step_of_a_loop_is_one_graph_and_one_wait(model):
    model.halve(x=[2**9, 1])
    short, _ = logged(model.halve, x=[2**3, 1])
    long, result = logged(model.halve, x=[2**13, 1])
    assert result["output"].tolist() == [1, 2**-13]
    assert (len(long.graphs) - len(short.graphs), long.waits - short.waits, long.allocations) == (10, 10, [])


def test_a_size_that_comes_from_data_reaches_the_host_between_two_graphs(model):
    log, result = logged(model.positive, x=[[1, -1, 2], [-3]])
    assert_rows(result.rows("output"), [np.exp([1, 2]), []])
    assert len(log.graphs) == 2


def test_such_a_size_has_buckets_too(model):
    for n in (30, 0, 31, 3):
        log, result = logged(model.counted, n=n)
        assert result["output"].tolist() == [*range(0, 2 * n * n, 2)]
        assert len(log.graphs) == 2


def test_a_failed_check_comes_back_with_the_results(model):
    model.encode(ids=[[1, 2]])
    with cudasim.recording() as log, pytest.raises(dimc.DimcError, match="outside vocab=50"):
        model.encode(ids=[[1, 50]])
    assert log.waits <= 1
    assert_rows(model.encode(ids=[[1, 2]]).rows("hidden"), [encode_in_numpy([1, 2])], 5e-5)


def test_an_output_that_nobody_reads_is_left_out_until_somebody_does(model):
    ids = token_rows(9, 4)

    def launches():
        with cudasim.recording() as log:
            result = model.encode(ids=ids)
            result["pooled"]
        return len(log.launches), result

    first, _ = launches()
    *_, (last, result) = (launches() for _ in range(6))
    assert last < first
    expected = [*map(encode_in_numpy, ids)]
    ids[0][:] = 3  # The result does not depend on what becomes of the arguments.
    assert_rows(result.rows("hidden"), expected, 5e-5)


def test_a_row_has_the_same_bits_in_every_bucket():
    for precision in ("float32", "float16"):
        function = load(compiled(precision)).encode
        (row,) = token_rows(13)
        alone = function(ids=[row])
        for others in ([2], [40, 7, 100], [150] * 9):
            result = function(ids=[*token_rows(*others), row])
            np.testing.assert_array_equal(result.rows("hidden")[-1], alone.rows("hidden")[0])
            np.testing.assert_array_equal(result["pooled"][-1], alone["pooled"][0])


@pytest.mark.parametrize("count", [200, exhaustive(1000)])
def test_many_shapes_hold_the_memory_of_the_largest(count):
    generator = np.random.default_rng(0)
    calls = [generator.integers(0, generator.integers(1, 201), generator.integers(1, 65)) for _ in range(count)]

    def most_bytes(calls):
        model = load(compiled("float32"))
        gc.collect()
        before = cudasim.device_bytes()
        most = 0
        with cudasim.recording(sample=1):
            for lengths in calls:
                model.encode(ids=[np.ones(length, np.int32) for length in lengths])["pooled"]
                most = max(most, cudasim.device_bytes() - before)
        return most

    assert most_bytes(calls) <= 2 * most_bytes([max(calls, key=sum)])


def test_the_graphs_that_are_kept_are_bounded(model, monkeypatch):
    alive = set()
    for name, note in {"cuGraphLaunch": alive.add, "cuGraphExecDestroy": alive.discard}.items():
        call = getattr(driver, name)
        monkeypatch.setattr(driver, name, lambda *given, call=call, note=note: note(int(given[0])) or call(*given))
    monkeypatch.setattr(queue, "MOST_GRAPHS", 3)
    for length in [200, 100, 40, 20, 10, 5] * 2:
        (row,) = random_rows([length])
        assert_rows(model.positive(x=[row]).rows("output"), [np.exp(row[row > 0])])
        assert 0 < len(alive) <= 3
