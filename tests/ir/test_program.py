import ml_dtypes
import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.driver.compiler import trace_build
from dimc.ir.evaluate import Evaluator
from dimc.ir.program import Program
from dimc.passes import PIPELINE
from dimc.passes.shard import Layout, parse_mesh, shard
from dimc.targets.cpu import cpu_target
from tests.support import streaming
from tests.support.programs import after, over_buckets, over_portable_capacities, own, traced
from tests.support.suite import batch, floats, ints, time

pytestmark = pytest.mark.fast

feat = rf.Dim(8, name="größe")
vocab = rf.Dim(5, name="größe")


class Everything(rf.Module):
    def __init__(self):
        self.embedding = rf.Embedding(vocab, feat)
        self.norm = rf.LayerNorm(feat)
        self.attention = rf.SelfAttention(feat, feat, key_dim_total=feat, value_dim_total=feat, num_heads=2)
        self.experts = rf.SegmentedLinear(feat, feat, experts=vocab)
        self.calls = rf.Parameter([feat])


model = Everything()


@dimc.export({"ids": ints(batch, time, sparse_dim=vocab)}, model=model)
def everything(ids):
    x = model.norm(model.attention(model.embedding(ids), axis=time))
    model.calls.assign_add(1)
    rf.print(x, 'a "label"')
    wide, _ = rf.concat((x, feat), (x, feat))
    causal = x + rf.dot_attention(rf.reduce_sum(x, axis=time), x, x, key_dim=feat, axis=time)
    causal = rf.matmul(rf.expand_dim(causal, vocab), rf.ones([feat, vocab]), reduce=vocab)
    steps, _, _ = rf.scan(spatial_dim=time, xs=causal, ys=rf.zeros([batch, feat]), body=lambda x, _: (x, None))
    chosen = rf.cond(batch.get_size_tensor() > 1, lambda: steps, lambda: -steps)
    chosen = rf.scatter(rf.sort(chosen, axis=feat)[0], indices=ids, indices_dim=time) + rf.random_uniform([batch])
    rf.set_requires_gradient(x)
    scores = rf.matmul(x, rf.replace_dim(rf.stop_gradient(x), in_dim=time)[0], reduce=feat)
    return {
        "scores": scores,
        "wide": wide,
        "by expert": model.experts(x, ids),
        "selected": rf.masked_select(ids, mask=ids > 0, dims=[time])[0],
        "chosen": chosen,
        "mean": rf.reduce_mean(x, axis=time),
        "spare": rf.zeros([(time - 1).ceildiv_right(2)]),
    }


STAGES = [list(PIPELINE)[:count] for count in range(len(PIPELINE) + 1)]


@pytest.mark.parametrize("passes", STAGES, ids=",".join)
def test_text_round_trip(passes):
    text = after(traced(everything), passes).text()
    assert Program(Program.parse(text).functions).text() == text


@dimc.export({"x": floats(batch, time)})
def grown(x):
    def step(state):
        return rf.cum_concat_step(rf.zeros([batch]), prev_accum=state[0], axis=state[1])

    return rf.while_loop(lambda state: rf.reduce_any(state[1].get_size_tensor() < 9, axis=batch), step, (x, time))[0]


@dimc.export({"x": floats(batch, time, feat)})
def attention_gradient(x):
    return rf.gradients(rf.dot_attention(x, x, x, key_dim=feat, axis=time), [x])[0]


def test_the_round_trip_covers_every_op():
    seen = {value.op.mnemonic for passes in STAGES for value in after(traced(everything), passes).values()}
    sharded = shard(traced(everything), Layout.parse(parse_mesh("all:2"), "time:all")).program
    assert Program(Program.parse(sharded.text()).functions).text() == sharded.text()
    others = [over_buckets(everything)[0], over_portable_capacities(grown), after(traced(streaming.conform), ["fuse"])]
    others += [
        after(traced(streaming.conform), PIPELINE),
        *(after(traced(attention_gradient), passes) for passes in (["fuse"], PIPELINE)),
        trace_build(streaming.step, cpu_target(None), None, str).program,
    ]
    assert all(Program(Program.parse(each.text()).functions).text() == each.text() for each in others)
    seen |= {value.op.mnemonic for program in others for value in program.values()}
    assert seen | {value.op.mnemonic for value in sharded.values()} == {kind.mnemonic for kind in own()}


def test_values_keep_the_users_line_through_the_passes():
    program = after(traced(everything), PIPELINE)
    (location,) = {value.location for value in program.values() if value.op.mnemonic == "packed_attention"}
    assert location == (__file__, everything.function.__code__.co_firstlineno + 2)


@pytest.mark.parametrize("dtype", [bool, "int32", "int64", "float16", ml_dtypes.bfloat16, "float32", "float64"])
@pytest.mark.parametrize("values", [[0, 1, 0, 0, 3], [1] * 5])
def test_constants_survive(dtype, values):
    array = np.array(values).astype(dtype)
    export = dimc.export({})(lambda: rf.convert_to_tensor(array, dims=[vocab]))
    (result,) = Evaluator({}).function(Program.parse(traced(export).text()).functions["forward"], [])
    assert result.dtype == array.dtype
    assert result.tolist() == array.tolist()


def test_shares_common_work_and_drops_dead_work_but_no_effect():
    @dimc.export({"x": floats(feat)})
    def forward(x):
        rf.tanh(x)
        rf.print(x)
        rf.print(x)
        return rf.exp(x) + rf.exp(x)

    assert [value.op.mnemonic for value in traced(forward).values()] == ["print", "print", "unary", "binary"]


VECTOR = "!dim.tensor<[@n], f32>"
TRUTH = "!dim.tensor<[], i1>"


def module(*lines):
    return f"""
        "dim.declare"() {{symbol = "n", size = 3}} : () -> ()
        "dim.declare"() {{symbol = "free"}} : () -> ()
        "dim.func"() ({{
        ^bb0(%x: {VECTOR}, %ok: {TRUTH}):
          {chr(10).join(lines)}
          "dim.return"(%x) : ({VECTOR}) -> ()
        }}) {{name = "f"}} : () -> ()"""


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([f'%a = "dim.unary"(%x) {{kind = "exp"}} : ({VECTOR}) -> {TRUTH}'], r"its result is float32\[n=3\], not bool"),
        ([f'%a = "dim.unary"(%x) {{kind = "frob"}} : ({VECTOR}) -> {VECTOR}'], "no unary op 'frob'"),
        ([f'%a = "dim.unary"(%x) : ({VECTOR}) -> {VECTOR}'], r"takes \(kind: str\)"),
        ([f'%a = "dim.unary"(%x) {{kind = 3}} : ({VECTOR}) -> {VECTOR}'], r"takes \(kind: str\)"),
        ([f'%a = "dim.unery"(%x) : ({VECTOR}) -> {VECTOR}'], "did you mean 'unary'"),
        ([f'%a = "dim.select"(%x) : ({VECTOR}) -> {VECTOR}'], "does not take 1 operands"),
        (['%a = "dim.iota"() {dim = #dim.of<@free>} : () -> !dim.tensor<[@free], i32>'], "free has no lengths"),
        (['%a = "dim.iota"() {dim = #dim.of<@m>} : () -> !dim.tensor<[@m], i32>'], "@m is not declared"),
        (['%a = "dim.iota"() {dim = #dim.of<@n>} : () -> tensor<3xi32>'], "is not a type"),
        (['%a = "dim.iota"('], "invalid MLIR in line 6"),
        (
            [
                f'%a = "dim.unary"(%b) {{kind = "exp"}} : ({VECTOR}) -> {VECTOR}',
                f'%b = "dim.unary"(%x) {{kind = "exp"}} : ({VECTOR}) -> {VECTOR}',
            ],
            "before its definition",
        ),
        (
            [
                f'"dim.store"(%x) {{name = "p", dims = [#dim.of<@n>]}} : ({VECTOR}) -> ()',
                f'"dim.check"(%ok) {{message = "no"}} : ({TRUTH}) -> ()',
            ],
            "a check follows a store",
        ),
    ],
)
def test_verifier_refuses(lines, message):
    Program.parse(module())
    with pytest.raises(dimc.DimcError, match=message):
        Program.parse(module(*lines))
