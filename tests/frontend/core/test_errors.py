"""A mistake in a model is one DimcError with the user's line, the dims involved and the likely fix."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import batch, floats, ints, random_rows, time

pytestmark = pytest.mark.fast

feat = rf.Dim(8, name="feat")
twin = rf.Dim(8, name="feat")
hidden = rf.Dim(5, name="hidden")
model = rf.Sequential(rf.Linear(twin, hidden), rf.Embedding(feat, hidden), rf.Linear(feat, hidden))

MISTAKES = [
    (lambda x: model[0](x), r"needs dim feat=8, but the tensor is float32\[batch, time, feat=8\].*look alike"),
    (lambda x: x + rf.zeros([twin]), "each has a dim that another lacks.*combine_bc.*look alike"),
    (lambda x: x * rf.zeros([hidden]), r"\[batch, time, feat=8\] and \[hidden=5\].*combine_bc"),
    (lambda x: rf.where(x > 0, rf.zeros([hidden]), 0), "allow_broadcast_all_sources"),
    (lambda x: model[2](rf.expand_dim(x, hidden)), "hidden=5 twice.*replace_dim"),
    (lambda x: model[1](x), "sparse over feat=8.*set_sparse_dim"),
    (lambda x: rf.reduce_sum(x, axis=1), "no axis numbers"),
    (lambda x: rf.reduce_sum(x, axis=hidden), "reduce_sum needs dim hidden=5"),
    (lambda x: rf.reduce(x, mode="meen", axis=time), "did you mean 'mean'"),
    (lambda x: rf.matmul(x, rf.zeros([hidden]), reduce=feat), "matmul needs dim feat=8"),
    (lambda x: rf.split_dims(x, axis=feat, dims=[hidden, rf.Dim(2)]), "10 elements, not feat=8"),
    (lambda x: rf.split(x, axis=feat, out_dims=[hidden]), "add up to 5"),
    (lambda x: rf.replace_dim(x, in_dim=feat, out_dim=hidden), "8 elements, not hidden=5"),
    (lambda x: rf.replace_dim(x, in_dim=time, out_dim=rf.Dim(name="keys")), r"over=\[batch\]"),
    (lambda x: rf.range_over_dim(rf.Dim(name="unbound")), "unbound has no lengths"),
    (lambda x: rf.gather(x, indices=x, axis=time), "must be integers"),
    (lambda x: rf.gather(x, indices=8, axis=feat), "index 8 is outside dim feat=8"),
    (lambda x: x.copy_transpose([batch, time]), "in some order"),
    (lambda x: x if x > 0 else -x, "Python cannot branch.*rf.where"),
    (lambda x: x[0], "rf.gather"),
    (lambda x: x + np.ones(8), "convert_to_tensor"),
    (lambda x: np.exp(x), "does not support ufuncs"),
    (lambda x: rf.relu(rf.replace_dim(x, in_dim=time)), r"returns \(tensor, dim\)"),
    (lambda x: rf.cast(x, "float8"), "no dtype 'float8'"),
    (lambda x: rf.Linear(feat, hidden)(x), "has no name.*model="),
    (lambda x: rf.logical_and(x, x), "takes bool, not float32"),
    (lambda x: {}["missing"], "KeyError: 'missing'"),
]


@pytest.mark.filterwarnings("ignore:no weights")
@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
@pytest.mark.parametrize("how", ["compile", "interpret"])
def test_mistakes_name_their_line(how, mistake, message):
    export = dimc.export({"x": floats(batch, time, feat)}, model=model)(lambda x: rf.relu(mistake(x)))
    with pytest.raises(dimc.DimcError, match=message) as caught:
        dimc.compile(export) if how == "compile" else dimc.interpret(export)(x=random_rows([2], 8))
    assert str(caught.value).startswith(f"{__file__}:{mistake.__code__.co_firstlineno}: ")


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: dimc.Spec([batch, 80], "float32"), "takes Dim objects"),
        (lambda: dimc.Spec([batch, batch], "float32"), "twice"),
        (lambda: dimc.Spec([batch], "float"), "no dtype"),
        (lambda: dimc.Spec([batch], "float32", sparse_dim=feat), "holds integers"),
        (lambda: dimc.Spec([batch, time + 1], "float32"), "derived dim"),
        (lambda: dimc.export(lambda x: x), "dict of specs"),
        (lambda: dimc.export({"y": floats()})(lambda x: x), "does not take the inputs y"),
        (lambda: dimc.export({"time": ints(batch, time)})(lambda time: time), "two inputs or ragged dims named 'time'"),
        (lambda: dimc.compile(lambda x: x), "@dimc.export"),
        (lambda: dimc.compile(dimc.export({"x": floats()})(lambda x: (x, x))), "dict of tensors by name, not tuple"),
        (lambda: dimc.compile([dimc.export({})(lambda: {})] * 2), "two exports are named"),
        (lambda: rf.Parameter([time]), "static"),
        (lambda: model[0].weight * 2, "only inside an exported function"),
        (lambda: rf.SelfAttention(feat, feat, key_dim_total=feat, value_dim_total=feat, num_heads=3), "3 heads"),
    ],
)
def test_bad_declarations(declare, message):
    with pytest.raises(dimc.DimcError, match=message):
        declare()


def test_a_tensor_does_not_outlive_its_call():
    kept = []

    @dimc.export({"x": floats()})
    def forward(x):
        kept.append(x)
        return kept[0] + x

    function = dimc.interpret(forward)
    function(x=1)
    with pytest.raises(dimc.DimcError, match="belongs to another call"):
        function(x=2)
