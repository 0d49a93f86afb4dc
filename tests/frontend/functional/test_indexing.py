"""Indexing, sorting, and dims whose lengths come from the data."""

import itertools

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support import reference
from tests.support.suite import Suite, batch, floats, ints, other, time
from tests.support.table import Table, at_most, feat, height, vocab

pytestmark = pytest.mark.thorough_if_compiled

two = rf.Dim(2, name="two")

# Each mode's fold of the values in one slot, and what it gives for none.
FOLDS = {
    "sum": (np.sum, 0),
    "mean": (np.mean, 0),
    "max": (np.max, -np.inf),
    "min": (np.min, np.inf),
    "logsumexp": (np.logaddexp.reduce, -np.inf),
    "logmeanexp": (lambda values: np.log(np.mean(np.exp(values))), -np.inf),
}


def slots(values, ids, fold, fill, count=5):
    return np.array([fold(values[ids == slot]) if (ids == slot).any() else fill for slot in range(count)])


def scatter_case(mode):
    return lambda s, ids: rf.scatter(s, indices=ids, indices_dim=time, mode=mode), lambda s, ids: slots(
        s, ids, *FOLDS[mode]
    )


def best_positions(s, ids):
    return slots(np.arange(len(s)), ids, lambda where: where[s[where].argmax()], -7)


def select_and_put_back(x, s):
    kept, dim = rf.masked_select(x, mask=s > 0, dims=[time])
    return rf.masked_scatter(rf.cumsum(kept, spatial_dim=dim), -x, mask=s > 0, dims=[time], in_dim=dim)


def put_back(x, s):
    out = -x
    out[s > 0] = x[s > 0].cumsum(0)
    return out


def ranks(row, k):
    return np.r_[np.argsort(-row, stable=True), len(row) : k][:k]


def nucleus(row, p, one_more, least):
    order = np.argsort(-row, stable=True)
    kept = np.zeros(len(row), bool)
    kept[order[: max(least, np.sum(row[order].cumsum() <= p) + one_more)]] = True
    return kept


def search(ids, ids2, **options):
    ordered, _, dim = rf.sort(ids, axis=time)
    return rf.search_sorted(ordered, ids2, axis=dim, **options)


def entropy(kind, estimate, target):
    return rf.cross_entropy(estimated=estimate, target=target, axis=feat, estimated_type=kind)


test_rows = Table(
    {
        **{f"scatter {mode}": scatter_case(mode) for mode in FOLDS},
        "scatter features": (
            lambda x, ids: rf.scatter(x, indices=ids - 1, indices_dim=time, fill_value=9, out_dim=two),
            lambda x, ids: slots(x, ids - 1, lambda rows: rows.sum(0), [9] * 4, 2),
        ),
        "scatter into rows": (
            lambda s, ids, z: rf.scatter(s, indices=ids, indices_dim=time, out_dim=other),
            lambda s, ids, z: slots(s, ids, np.sum, 0, len(z)),
        ),
        "scatter several": (
            lambda x, ids: rf.scatter(
                x, indices=ids + rf.cast(x > 0, "int32") * 5, indices_dim=[time, feat], out_dim=[two, vocab]
            ),
            lambda x, ids: slots(x, ids[:, None] + (x > 0) * 5, np.sum, 0, 10).reshape(2, 5),
        ),
        "scatter_argmax": (
            lambda s, ids: rf.scatter_argmax(s, indices=ids, indices_dim=time, invalid_idx=-7),
            best_positions,
        ),
        "scatter_logsumexp": (
            lambda s, ids: rf.scatter_logsumexp(s * 200, indices=ids, indices_dim=time, fill_value=1),
            lambda s, ids: slots(s * 200, ids, np.logaddexp.reduce, 1),
        ),
        "scatter_logmeanexp": (
            lambda s, ids: rf.scatter_logmeanexp(s, indices=ids, indices_dim=time),
            scatter_case("logmeanexp")[1],
        ),
        "masked_select": (lambda x, s: rf.masked_select(x, mask=s > 0, dims=[time]), lambda x, s: x[s > 0]),
        "masked_select two": (lambda x: rf.masked_select(x, mask=x > 0, dims=[feat, time]), lambda x: x.T[x.T > 0]),
        "masked_scatter": (select_and_put_back, put_back),
        "sort": (lambda x: rf.sort(x, axis=time), lambda x: np.sort(x.T)),
        "sort is stable": (lambda ids: rf.sort(ids, axis=time, descending=True)[1], lambda ids: ranks(ids, len(ids))),
        "top_k": (lambda s: rf.top_k(s, axis=time, k=3), lambda s: np.r_[np.sort(s)[::-1], [-np.inf] * 3][:3]),
        "top_k indices": (lambda ids: rf.top_k(ids, axis=time, k_dim=feat)[1], lambda ids: ranks(ids, 4)),
        "top_k by rows": (
            lambda ids, n: rf.top_k(ids, axis=time, k=n, k_dim=at_most(4))[1],
            lambda ids, n: ranks(ids, n),
        ),
        "top_k of two axes": (
            lambda image: rf.top_k(image, axis=[feat, height], k=2)[1][1],
            lambda image: np.reshape([ranks(frame.T.ravel(), 2) % 5 for frame in image], (-1, 2)),
        ),
        "top_1": (lambda x: rf.top_1(x, axis=feat)[1], lambda x: x.argmax(1)),
        "top_k_mask": (
            lambda ids: rf.top_k_mask(ids, axis=time, k=3),
            lambda ids: np.isin(range(len(ids)), ranks(ids, 3)),
        ),
        "top_p_mask": (
            lambda s: rf.top_p_mask(rf.softmax(s, axis=time), axis=time, p=0.6),
            lambda s: nucleus(reference.softmax(s), 0.6, True, 1),
        ),
        "top_p_mask within p": (
            lambda s: rf.top_p_mask(rf.softmax(s, axis=time), axis=time, p=0.6, one_more=False, min_tokens_to_keep=2),
            lambda s: nucleus(reference.softmax(s), 0.6, False, 2),
        ),
        "search left": (lambda ids, ids2: search(ids, ids2), lambda ids, ids2: np.sort(ids).searchsorted(ids2)),
        "search right": (
            lambda ids, ids2: search(ids, ids2, side="right"),
            lambda ids, ids2: np.sort(ids).searchsorted(ids2, "right"),
        ),
        "one_hot": (lambda ids: rf.one_hot(ids), lambda ids: np.eye(5)[ids]),
        "sparse_to_dense": (
            lambda ids, s: rf.sparse_to_dense(ids, label_value=s, other_value=-1, axis=feat),
            lambda ids, s: np.where(ids[:, None] == np.arange(4), s[:, None], -1),
        ),
        "sparse entropy": (
            lambda x, ids: entropy("logits", x, rf.set_sparse_dim(ids % 4, feat)),
            lambda x, ids: -np.log(reference.softmax(x))[range(len(x)), ids % 4],
        ),
        "dense entropy": (
            lambda x: entropy("probs", rf.relu(x), rf.relu(x)),
            lambda x: -(np.maximum(x, 0) * np.log(abs(x))).sum(1),
        ),
        "ctc_greedy_decode": (
            lambda x: rf.ctc_greedy_decode(x, in_spatial_dim=time, blank_index=1),
            lambda x: [label for label, _ in itertools.groupby(x.argmax(1)) if label != 1],
        ),
    }
).test()

suite = Suite()


@suite.export
def ordered(s=floats(batch, time)):
    ascending, order, dim = rf.sort(s, axis=time)
    return {
        "ascending": order,
        "best": rf.top_k(s, axis=time, k=4)[1],
        "found": rf.search_sorted(ascending, s, axis=dim, side="right"),
    }


def test_special_values_keep_their_order(backend):
    result = suite.on(backend).ordered(s=[[np.nan, np.inf, -np.inf, np.nan, 0.0, -0.0], [-np.inf, -np.inf], [np.inf]])
    assert [row.tolist() for row in result.rows("ascending")] == [[2, 4, 5, 1, 0, 3], [0, 1], [0]]
    assert result["best"].tolist() == [[0, 3, 1, 4], [0, 1, 2, 3], [0, 1, 2, 3]]
    assert [row.tolist() for row in result.rows("found")] == [[6, 4, 1, 6, 3, 3], [2, 2], [1]]


@suite.export
def long_rows(ids=ints(batch, time)):
    return {
        "counts": rf.scatter(rf.ones_like(ids), indices=ids, indices_dim=time, out_dim=vocab),
        "selected": rf.masked_select(rf.range_over_dim(time), mask=ids == 3, dims=[time])[0],
    }


def test_long_rows(backend):
    """Quadratic work would not end, and one loop over a row would be cut short on lavapipe."""
    ids = np.random.default_rng(0).integers(-(2**31), 2**31, 300_001) % 7
    result = suite.on(backend).long_rows(ids=[ids, ids[:5]])
    assert result["counts"][0].tolist() == np.bincount(ids)[:5].tolist()
    np.testing.assert_array_equal(result.rows("selected")[0], np.flatnonzero(ids == 3))
    result = suite.on(backend).ordered(s=[ids.astype(float)])
    np.testing.assert_array_equal(result["ascending"][0], np.argsort(ids, stable=True))
    np.testing.assert_array_equal(result["best"][0], np.flatnonzero(ids == 6)[:4])


def test_labels():
    @dimc.export({"x": floats(batch, time, feat)})
    def forward(x):
        assert rf.reduce_argmax(x, axis=time).sparse_dim == rf.sort(x, axis=time)[1].sparse_dim == time
        assert rf.top_k(x, axis=feat, k=2)[2].dimension == 2
        assert rf.masked_select(x, mask=rf.reduce_sum(x, axis=feat) > 0, dims=[time])[0].feature_dim == feat
        template = x.copy_template()
        assert (template.dims, template.dtype, template.feature_dim, template.raw_tensor) == (
            x.dims,
            "float32",
            feat,
            None,
        )
        return rf.zeros_like(template)

    assert dimc.interpret(forward)(x=[np.ones((2, 4))])["output"].tolist() == [[[0] * 4] * 2]
