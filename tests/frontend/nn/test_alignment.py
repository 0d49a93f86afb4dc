"""Alignments and label smoothing, against exhaustive search and sums by hand."""

import functools
import itertools

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support import reference
from tests.support.suite import Suite, assert_rows, batch, floats, ints, other, poisoned, random_rows, time

pytestmark = pytest.mark.thorough_if_compiled

classes = rf.Dim(3, name="classes")
BLANK = 2
suite = Suite()


@suite.export
def best_paths(logits=floats(batch, time, classes), targets=ints(batch, other)):
    shared = {"input_spatial_dim": time, "targets_spatial_dim": other, "blank_index": BLANK}
    return {
        "looping": rf.ctc_best_path(logits=logits, targets=targets, **shared),
        "single": rf.ctc_best_path(logits=logits, targets=targets, label_loop=False, **shared),
    }


def _best_path(logits, targets, has_loop):
    def labels(path):
        return [label for label in ((each for each, _ in itertools.groupby(path)) if has_loop else path) if label != 2]

    paths = [path for path in itertools.product(range(3), repeat=len(logits)) if labels(path) == targets]
    return max(paths, key=lambda path: sum(map(np.take, logits, path)), default=[BLANK] * len(logits))


def test_the_best_path_is_the_best_of_all(backend):
    lengths = [6, 0, 4, 2, 3, 7, 1]
    targets = [[0, 1, 1], [], [], [0, 0], [1, 0, 1], [1, 0], [0, 1]]
    rows = random_rows(lengths, 3)
    result = suite.on(backend).best_paths(logits=poisoned(rows), time=lengths, targets=targets)
    for name, has_loop in (("looping", True), ("single", False)):
        assert_rows(result.rows(name), [_best_path(*pair, has_loop) for pair in zip(rows, targets, strict=True)])


@suite.export
def durations(path=ints(batch, time), labels=ints(batch, other)):
    shared = {"path": path, "path_spatial_dim": time, "blank_index": BLANK}
    return {
        "states": rf.ctc_durations_from_path(targets_spatial_dim=other, **shared)[0],
        "blanks": rf.ctc_no_label_loop_blank_durations_from_path(**shared)[0],
    }


def test_durations(backend):
    paths = [[2, 2, 0, 0, 1, 2, 1], [], [2, 2], [0]]
    result = suite.on(backend).durations(path=paths, labels=[[0, 1, 1], [], [], [0]])
    assert_rows(result.rows("states"), [[2, 2, 0, 1, 1, 1, 0], [0], [2], [0, 1, 0]])
    assert_rows(result.rows("blanks"), [[2, 0, 0, 1, 0], [0], [2], [0, 0]])
    with pytest.raises(dimc.DimcError, match="labels do not match the lengths of other"):
        suite.on(backend).durations(path=paths, labels=[[0, 1], [], [], [0]])


@suite.export
def distances(a=ints(batch, time), b=ints(batch, other)):
    return {"across": rf.edit_distance(a, time, b, other), "within": rf.edit_distance(a, time, a % 2, time)}


@functools.cache
def _distance(a, b):
    if not a or not b:
        return len(a + b)
    return min(_distance(a[1:], b) + 1, _distance(a, b[1:]) + 1, _distance(a[1:], b[1:]) + (a[0] != b[0]))


def test_edit_distance(backend):
    generator = np.random.default_rng(0)
    lengths = [*itertools.product([0, 1, 2, 5, 9], repeat=2)]
    a, b = ([generator.integers(0, 3, pair[side]).tolist() for pair in lengths] for side in range(2))
    a.append([*b"kitten"])
    b.append([*b"sitting"])
    result = suite.on(backend).distances(a=a, b=b)
    assert result["across"][-1] == 3
    assert result["across"].tolist() == [_distance(tuple(x), tuple(y)) for x, y in zip(a, b, strict=True)]
    assert result["within"].tolist() == [_distance(tuple(x), tuple(each % 2 for each in x)) for x in a]


@suite.export
def smoothing(logits=floats(batch, time, classes), labels=ints(batch, time, sparse_dim=classes)):
    def loss(log_probs):
        return rf.cross_entropy(estimated=log_probs, target=labels, axis=classes, estimated_type="log-probs")

    smoothed = rf.label_smoothed_log_prob_gradient(logits, 0.2)
    partly = rf.label_smoothed_log_prob_gradient(logits, 0.2, exclude_labels=[BLANK])
    with rf.stop_gradient_scope():
        frozen = rf.exp(logits)
    return {
        "sparse": rf.label_smoothing(labels, 0.2),
        "dense": rf.label_smoothing(rf.softmax(logits, axis=classes), 0.2),
        "smoothed": smoothed,
        "gradient": rf.gradient(loss(smoothed), logits),
        "partly": rf.gradient(loss(partly), logits),
        "frozen": rf.gradient(frozen * logits, logits),
    }


def test_label_smoothing(backend):
    rows = random_rows([2, 0, 1], 3)
    labels = [[0, 1], [], [1]]
    result = suite.on(backend).smoothing(logits=poisoned(rows), time=[2, 0, 1], labels=labels)
    moved = np.array([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]])
    assert_rows(result.rows("sparse"), [moved[each] for each in labels])
    assert_rows(result.rows("dense"), [reference.softmax(row) @ moved for row in rows])
    assert_rows(result.rows("smoothed"), rows)
    assert_rows(result.rows("gradient"), [-moved[each] for each in labels])
    assert_rows(result.rows("partly"), [-np.array([[0.8, 0.2, 0], [0.2, 0.8, 0]])[each] for each in labels])
    assert_rows(result.rows("frozen"), [np.exp(row) for row in rows])
