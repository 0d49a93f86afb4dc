"""A dim's name is a label. What dimc knows of the dims that it makes is their origin."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.driver.compiler import trace_build
from dimc.driver.layouts import LayoutRequest
from dimc.ir.dims import Origin
from dimc.ir.program import Program
from dimc.targets import find_target
from tests.support.programs import traced
from tests.support.suite import batch, floats, time

pytestmark = pytest.mark.fast


def layer(name, size):
    dim = rf.Dim(size, name=name)
    model = rf.Linear(dim, rf.Dim(1, name="out"))
    return dimc.export({"x": floats(dim)}, model=model)(lambda x: model(x))


def test_a_name_reaches_the_manifest_as_it_is():
    weights = {"weight": np.ones((4, 1)), "bias": np.ones(1)}
    for request in (None, LayoutRequest.parse("all:2", "a@b:all", {}, None)):
        _, _, manifest = trace_build(layer("a@b", 4), find_target("cpu", None), weights, print, request).lowered
        assert [each.dims for each in manifest.parameters] == [["out"], ["a@b", "out"]]


def test_an_automatic_layout_may_split_a_dim_with_a_prime():
    request = LayoutRequest.parse("all:2", "auto", {}, None)
    assert str(request.resolve(traced(layer("x'", 2**24)))) == "x':all"


def test_origins_survive_the_text():
    export = dimc.export({"x": floats(batch, time)})(lambda x: rf.replace_dim(x, in_dim=time)[0])
    (body,) = Program.parse(traced(export).text()).functions.values()
    assert body.arguments[0].dims[1].root.origin == Origin("width", "time")
    assert body.results[0].dims[1].root.origin == Origin("alias", "time")
