import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import batch, floats, time

feat = rf.Dim(2, name="feat")
model = rf.Linear(feat, feat)
WEIGHTS = {"weight": np.eye(2) * 3, "bias": np.zeros(2)}


@dimc.export({"x": floats(batch, time, feat)}, model=model)
def forward(x):
    y = model(x)
    print(y, model.bias)
    return y


def test_interpreting_shows_values_and_compiling_shows_types(capsys):
    dimc.interpret(forward, weights=WEIGHTS)(x=[[[1, 2]]])
    shown = "Tensor(float32[batch, time, feat=2],\n  [[[3. 6.]]]) Parameter(float32[feat=2],\n  [0. 0.])\n"
    assert capsys.readouterr().out == shown
    dimc.compile(forward, weights=WEIGHTS)
    assert capsys.readouterr().out == "Tensor(float32[batch, time, feat=2]) Parameter(float32[feat=2])\n"


def test_an_artifact_shows_its_stages_and_is_reproducible(tmp_path):
    first, second = (dimc.compile(forward, weights=WEIGHTS) for _ in range(2))
    assert '"dim.dot"' in first.text("dim")
    assert "stablehlo.select" in first.text("stablehlo")
    with pytest.raises(dimc.DimcError, match="only the cuda target has PTX"):
        first.text("ptx")
    first.save(tmp_path / "a")
    second.save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert b"tests/driver" not in (tmp_path / "a").read_bytes()


def test_every_public_name_exists():
    for module in (dimc, rf, rf.init, rf.audio, rf.encoder.conformer, rf.encoder.transformer, rf.decoder.transformer):
        assert all(hasattr(module, name) for name in module.__all__)
