import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import Suite, assert_rows, batch, floats, ints, random_rows, time

pytestmark = pytest.mark.thorough_on_gpus

a = rf.Dim(2, name="a")
b = rf.Dim(3, name="b")
c = rf.Dim(6, name="c")
one = rf.Dim(1, name="one")
TABLE = rf.convert_to_tensor(np.arange(6, dtype="float32"), dims=[c]) * 10
suite = Suite()


@suite.export
def reshapes(x=floats(batch, a, time, b)):
    merged, ba = rf.merge_dims(x, dims=[b, a], out_dim=c)
    left, right = rf.split(x, axis=b, out_dims=[one, b - 1])
    return {
        "merged": merged,
        "split": rf.split_dims(merged, axis=ba, dims=[a, b]),
        "reshaped": rf.reshape(x, [a, b], [b, a]),
        "rotated": rf.concat((right, b - 1), (left, one))[0],
        "squeezed": rf.squeeze(left, one),
        "expanded": rf.expand_dim(x, one),
        "joined": rf.concat((x, b), (TABLE, c), allow_broadcast=True)[0],
    }


def test_static_reshapes(backend):
    rows = [row.transpose(1, 0, 2) for row in random_rows([4, 0, 1], 2, 3)]
    result = suite.on(backend).reshapes(x=rows)
    expected = {
        "merged": lambda row: row.transpose(2, 0, 1).reshape(6, row.shape[1]),
        "split": lambda row: row.transpose(2, 0, 1).reshape(2, 3, row.shape[1]),
        "reshaped": lambda row: row.transpose(0, 2, 1).reshape(3, 2, row.shape[1]),
        "rotated": lambda row: np.roll(row, -1, 2),
        "squeezed": lambda row: row[..., 0],
        "expanded": lambda row: row[..., None],
        "joined": lambda row: np.concatenate([row, np.broadcast_to(np.arange(0, 60, 10), (*row.shape[:2], 6))], 2),
    }
    for name, function in expected.items():
        assert_rows(result.rows(name), [function(row) for row in rows])


@pytest.mark.parametrize(
    ("function", "dims"),
    [
        (lambda x, y, ids: x + y, (batch, time, a)),
        (lambda x, y, ids: y + x, (a, batch, time)),
        (lambda x, y, ids: rf.combine_bc(y, "*", ids), (a, batch, b)),
        (lambda x, y, ids: rf.combine_bc(y, "*", ids, dim_order=[b, batch]), (b, batch, a)),
        (lambda x, y, ids: rf.matmul(rf.expand_dim(y, c), x, reduce=a), (batch, c, time)),
        (lambda x, y, ids: rf.gather(x, indices=ids, axis=time), (batch, b, a)),
        (lambda x, y, ids: rf.reduce_sum(x.copy_transpose([a, time, batch]), axis=time), (a, batch)),
        (lambda x, y, ids: rf.softmax(rf.range_over_dim(time), axis=time), (batch, time)),
    ],
)
def test_order_of_dims(function, dims):
    seen = []

    @dimc.export({"x": floats(batch, time, a), "y": floats(a, batch), "ids": ints(b, batch)})
    def forward(x, y, ids):
        seen.append(function(x, y, ids))
        return seen[-1]

    result = dimc.interpret(forward)(x=random_rows([4] * 5, 2), y=np.zeros((2, 5)), ids=np.zeros((3, 5), int))
    assert seen[0].dims == dims
    assert result["output"].shape == tuple({batch: 5, time: 4}.get(dim, dim.dimension) for dim in dims)


def test_feature_and_sparse_dims_follow_the_tensor():
    x = rf.zeros([a, c], feature_dim=c)
    assert rf.tanh(x + rf.ones([a])).feature_dim == c
    assert rf.split_dims(x, axis=c, dims=[b, rf.Dim(2)]).feature_dim.dimension == 2
    assert rf.reduce_sum(x, axis=c).feature_dim is None
    assert rf.reduce_argmax(x, axis=c).sparse_dim == c
    assert rf.cast(rf.range_over_dim(c), "float32").sparse_dim is None
    assert dimc.Spec([batch, c, a, time], "float32").feature_dim == a
    assert dimc.Spec([batch, c], "float32", feature_dim=None).feature_dim is None
