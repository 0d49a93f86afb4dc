"""Each pass on a few lines of IR, with the lines that it should give."""

import pytest

import dimc
from dimc.ir.program import Program
from dimc.passes import PassContext, run_passes
from dimc.passes.shard import Layout, parse_mesh
from dimc.targets import find_target
from tests.support.filecheck import assert_lines

pytestmark = pytest.mark.fast

LENGTHS = "!dim.tensor<[@batch], i32>"
BUFFER = "!dim.tensor<[@batch, @width, @feat], f32>"
FRAMES = "!dim.tensor<[@batch, @time, @feat], f32>"
WEIGHT = "!dim.tensor<[@feat, @out], f32>"
OUTPUTS = "!dim.tensor<[@batch, @time, @out], f32>"
POOLED = "!dim.tensor<[@batch, @feat], f32>"


def function(body):
    """The body gets `%x`, which is ragged."""
    return f"""
        "dim.declare"() {{symbol = "batch"}} : () -> ()
        "dim.declare"() {{symbol = "width"}} : () -> ()
        "dim.declare"() {{symbol = "time", over = [#dim.of<@batch>]}} : () -> ()
        "dim.declare"() {{symbol = "feat", size = 64}} : () -> ()
        "dim.declare"() {{symbol = "out", size = 128}} : () -> ()
        "dim.func"() ({{
        ^bb0(%buffer: {BUFFER}, %lengths: {LENGTHS}):
          "dim.bind"(%lengths) {{dim = #dim.of<@time>}} : ({LENGTHS}) -> ()
          %x = "dim.slice"(%buffer) {{whole = #dim.of<@width>, part = #dim.of<@time>}} : ({BUFFER}) -> {FRAMES}
          {body}
        }}) {{name = "f"}} : () -> ()"""


LAYER = function(f"""
    %w = "dim.read_parameter"() {{name = "w", dims = [#dim.of<@feat>, #dim.of<@out>], dtype = "float32"}}
        : () -> {WEIGHT}
    %product = "dim.dot"(%x, %w) {{dims = [#dim.of<@feat>]}} : ({FRAMES}, {WEIGHT}) -> {OUTPUTS}
    %y = "dim.unary"(%product) {{kind = "tanh"}} : ({OUTPUTS}) -> {OUTPUTS}
    "dim.return"(%y) : ({OUTPUTS}) -> ()""")
PEAK = function(f"""
    %y = "dim.reduce"(%x) {{kind = "max", dims = [#dim.of<@time>]}} : ({FRAMES}) -> {POOLED}
    "dim.return"(%y) : ({POOLED}) -> ()""")


def optimised(text, *passes, layout=None):
    context = PassContext(find_target("cpu", None).kernels, layout and Layout.parse(parse_mesh("all:2"), layout))
    return run_passes(Program.parse(text), passes, context).text(locations=False)


def test_quantize_scales_the_product_of_an_int8_weight():
    expected = """
        %1 = "dim.read_parameter"() {..., name = "w"} : () -> !dim.tensor<[@feat, @out], i8>
        %2 = "dim.read_parameter"() {..., name = "w:scale"} : () -> !dim.tensor<[@out], f32>
        %3 = "dim.dot"(%0, %1) ...
        %4 = "dim.binary"(%3, %2) {kind = "mul"} ...
        %5 = "dim.unary"(%4) {kind = "tanh"} ..."""
    assert_lines(optimised(LAYER, "quantize"), expected)


def test_shard_all_reduces_a_contraction_before_its_activation():
    expected = """
        ..."dim.read_parameter"() ... -> !dim.tensor<[@feat_all, @out], f32>
        ..."dim.dot"(...) {..., dims = [#dim.of<@feat_all>], ...
        ..."dim.collective"(...) {axes = [0], kind = "sum", new = [], old = []} ...
        ..."dim.unary"(...) {kind = "tanh"} ..."""
    assert_lines(optimised(LAYER, "shard", layout="feat:all"), expected)


def test_shard_needs_a_layout():
    with pytest.raises(dimc.DimcError, match="needs a mesh and a layout"):
        optimised(LAYER, "shard")


def test_fuse_makes_the_activation_an_epilogue():
    expected = f"""
        %2 = "dim.fused_linear"(%0, %1) ({{
        %3 = "dim.unary"(%arg2) {{kind = "tanh"}} : (!dim.tensor<[], f32>) -> !dim.tensor<[], f32>
        }}) ... -> {OUTPUTS}
        "dim.return"(%2) ..."""
    assert_lines(optimised(LAYER, "fuse"), expected)


def test_pack_computes_on_tokens_between_two_gathers():
    expected = f"""
        ..."dim.gather"(%0, ...) ... -> !dim.tensor<[@time_tokens, @feat], f32>
        ..."dim.dot"(...) ... -> !dim.tensor<[@time_tokens, @out], f32>
        ..."dim.unary"(...) ... -> !dim.tensor<[@time_tokens, @out], f32>
        ..."dim.gather"(...) ... -> {OUTPUTS}"""
    assert_lines(optimised(LAYER, "pack"), expected)


def test_mask_fills_with_the_identity_and_only_where_padding_is_read():
    expected = """
        %1 = "dim.constant"() {dims = [], value = dense<0xFF800000> : tensor<f32>} ...
        %2 = "dim.mask"(%0, %1) {dim = #dim.of<@time>} ...
        %3 = "dim.reduce"(%2) ..."""
    assert_lines(optimised(PEAK, "mask"), expected)
    assert "dim.mask" not in optimised(LAYER, "mask")


def test_lengths_makes_a_mask_a_comparison_with_the_lengths():
    expected = """
        %0 = "dim.reduce"(%arg1) {dims = [#dim.of<@batch>], kind = "max"} ...
        "dim.bind"(...) {dim = #dim.of<@time>} : (!dim.tensor<[], i32>) -> ()
        ..."dim.compare"(%arg1, ...) {kind = "gt"} ...
        ..."dim.select"(...
        ..."dim.reduce"(...) {dims = [#dim.of<@time>], kind = "max"} ..."""
    text = optimised(PEAK, "mask", "lengths")
    assert_lines(text, expected)
    assert "over =" not in text
