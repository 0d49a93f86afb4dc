import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dimc import DimcError
from dimc.ir.dims import DimExpr
from dimc.ir.syntax import DimParser, DimPrinter

pytestmark = pytest.mark.fast

batch = DimExpr(name="batch")
beam = DimExpr(4, name="beam")
t = DimExpr(name="t", over=batch)
u = DimExpr(name="u", over=[batch, beam])
feat = DimExpr(8, name="feat")
heads = DimExpr(2, name="heads")


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (1 + t, t + 1),
        ((t + 1) + 1, t + 2),
        (t + t, 2 * t),
        (t * 2, 2 * t),
        (t + u, u + t),
        ((t + 3) - 3, t),
        ((t - 1) - 2, t - 3),
        (t + -1, t - 1),
        ((t + u) - u, t),
        ((t // 2) // 3, t // 6),
        ((2 * t + 5) // 2, t + 2),
        (t.ceildiv_right(2).ceildiv_right(2), t.ceildiv_right(4)),
        ((t + u) * feat, t * feat + u * feat),
        ((t * feat) // feat, t),
        (feat // 2 + feat // 2, feat),
        (heads * (feat // heads), feat),
    ],
    ids=str,
)
def test_equal_by_normal_form(left, right):
    assert left == right
    assert hash(left) == hash(right)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((t - 3) + 3, t),
        (2 * (t // 2), t),
        (feat // 2, DimExpr(4)),
        (feat * heads, heads * feat),
        (DimExpr(8, name="feat"), feat),
        (DimExpr(name="t", over=batch), t),
        (3 * (feat // 3), feat),
    ],
    ids=str,
)
def test_unequal(left, right):
    assert left != right


def test_kinds():
    assert ((feat // 2 + 1).dimension, (heads - feat).dimension, (t + 1).dimension) == (5, 0, None)
    assert feat.is_static()
    assert batch.is_dynamic()
    assert (batch.over, (t + 1).over, (t + u).over) == ((), (batch,), (batch, beam))
    assert DimExpr(over=t).over == (batch, t)


def test_is_immutable_and_copies_to_itself():
    with pytest.raises(DimcError, match="immutable"):
        feat.dimension = 3
    assert copy.deepcopy([t + 1, t]) == [t + 1, t]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DimExpr(-1), "integer"),
        (lambda: DimExpr(2.5), "integer"),
        (lambda: DimExpr("time"), "integer"),
        (lambda: DimExpr(3, over=batch), "static dim takes neither"),
        (lambda: DimExpr(over="batch"), "takes Dim objects"),
        (lambda: DimExpr(over=[batch, batch]), "twice"),
        (lambda: t // 0, "static and positive"),
        (lambda: feat // t, "static and positive"),
        (lambda: t * 0.5, "integer"),
    ],
)
def test_refuses(make, message):
    with pytest.raises(DimcError, match=message):
        make()


def _extend(expressions):
    divisors = st.sampled_from([1, 2, 3, 4, heads])
    return st.tuples(st.sampled_from("+-*"), expressions, expressions | st.integers(0, 5)) | st.tuples(
        st.sampled_from(["//", "ceil"]), expressions, divisors
    )


EXPRESSIONS = st.recursive(st.sampled_from([t, u, batch, feat, heads]), _extend, max_leaves=6)
ON_DIMS = {
    "+": DimExpr.__add__,
    "-": DimExpr.__sub__,
    "*": DimExpr.__mul__,
    "//": DimExpr.__floordiv__,
    "ceil": DimExpr.ceildiv_right,
}
ON_NUMBERS = {"+": int.__add__, "-": lambda a, b: max(a - b, 0), "*": int.__mul__, "//": int.__floordiv__}
ON_NUMBERS |= {"ceil": lambda a, b: -(-a // b)}
PRIMITIVES = {"add": int.__add__, "sub": int.__sub__, "mul": int.__mul__, "div": int.__floordiv__, "max": max}


def _fold(expression, operators, leaf):
    if not isinstance(expression, tuple):
        return leaf(expression)
    return operators[expression[0]](*(_fold(each, operators, leaf) for each in expression[1:]))


@given(EXPRESSIONS, st.fixed_dictionaries(dict.fromkeys(["t", "u", "batch"], st.integers(0, 30))))
def test_normal_form_keeps_the_length(expression, sizes):
    sizes |= {"feat": 8, "heads": 2}
    expected = _fold(expression, ON_NUMBERS, lambda leaf: leaf if isinstance(leaf, int) else sizes[leaf.name])
    dim = _fold(expression, ON_DIMS, lambda leaf: leaf)
    assert dim.compute(lambda root: sizes[root.name], int, lambda kind, a, b: PRIMITIVES[kind](a, b)) == expected


@given(EXPRESSIONS)
def test_text_gives_the_same_dim_back(expression):
    dim = _fold(expression, ON_DIMS, lambda leaf: leaf)
    reader = DimParser()
    for root in (t, u, batch, feat, heads):
        reader.declare(root.name, root)
    assert reader.dim(DimPrinter().dim(dim)) == dim
