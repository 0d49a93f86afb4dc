"""Products along a dim."""

import numpy as np
import pytest

import dimc.frontend as rf
from tests.support.table import Table, feat, time

pytestmark = pytest.mark.thorough_if_compiled


def extreme(position, where):
    """Factors whose running product fits float32, though the product of the third and the fourth does not."""
    return where(position == 0, 1e-30, where((position == 2) | (position == 3), 1e30, -1.0))


test_rows = Table(
    {
        "running": (lambda x: rf.cumprod(x, spatial_dim=time), lambda x: np.cumprod(x, axis=0)),
        "static": (lambda x: rf.cumprod(x, spatial_dim=feat), lambda x: np.cumprod(x, axis=1)),
        "exclusive": (lambda s: rf.cumprod(s, spatial_dim=time, exclusive=True), lambda s: np.cumprod([1, *s])[:-1]),
        "whole": (lambda x: rf.reduce_prod(x, axis=time), lambda x: np.prod(x, axis=0)),
        "two dims": (lambda x: rf.reduce_prod(x, axis=[time, feat]), lambda x: np.prod(x)),
        "integers": (lambda ids: rf.reduce_prod(ids + 1, axis=time), lambda ids: np.prod(ids + 1)),
        "extreme": (
            lambda s: rf.cumprod(extreme(rf.range_over_dim(time), rf.where) + s * 0, spatial_dim=time) * 1e-30,
            lambda s: np.cumprod(extreme(np.arange(len(s)), np.where)) * 1e-30,
        ),
        "gradient": (
            lambda s: rf.gradient(rf.reduce_prod(s, axis=time), s),
            lambda s: np.array([np.prod(np.delete(s, at)) for at in range(len(s))]),
        ),
    }
).test()
