import textwrap

import pytest

import dimc

PAIR = """\
import numpy as np
import returnn.frontend as rf
from returnn.tensor import Dim, Tensor, batch_dim

extern_data = {"data": {"dims": [batch_dim], "dtype": "float32"}}
optimizer, learning_rate = {"class": "sgd"}, 1.0

def part(a, b):
    module = rf.Module()
    module.a, module.b = rf.Parameter([], initial=a), rf.Parameter([], initial=b)
    return module

def get_model(**_):
    model = rf.Module()
    model.first, model.second = part(-1.0, -2.0), part(-3.0, -4.0)
    return model

def forward_step(*, model, **_):
    for name, parameter in sorted(model.named_parameters()):
        rf.copy(parameter).mark_as_output(name.replace(".", "_"))

def train_step(*, model, extern_data, **_):
    (sum(model.parameters()) * extern_data["data"]).mark_as_loss("sum")
    rf.cast(rf.get_run_ctx().get_epoch_tensor(), "float32").mark_as_loss("epoch", as_error=True)
"""


@pytest.fixture
def four_scalars(tmp_path, monkeypatch):
    """Makes a model of four numbers, whose gradients are the sum of the data. The test runs in its own folder."""
    monkeypatch.chdir(tmp_path)

    def made(*parts, weights=None, compiled=False):
        (path := tmp_path / "config.py").write_text("\n".join([PAIR, *map(textwrap.dedent, parts)]))
        if not compiled:
            return dimc.interpret(path, from_="returnn", weights=weights)
        dimc.compile(path, from_="returnn", weights=weights).save("model.vmfb")
        return dimc.load("model.vmfb")

    return made
