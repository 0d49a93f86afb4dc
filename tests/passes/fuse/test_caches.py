"""A decoder in reduced precision: its caches, its merged projections, and its saved state."""

import functools

import numpy as np
import pytest
import safetensors.numpy

import dimc
import dimc.frontend as rf
from dimc.driver.compiler import trace_build
from dimc.driver.interpreter import evaluate
from dimc.format.dtypes import float_info
from dimc.passes.quantize import quantize
from dimc.targets import find_target
from tests.support.gpus import compile_for, require_device
from tests.support.programs import after, traced
from tests.support.suite import batch, ints, load, random_weights, time

vocab = rf.Dim(80, name="vocab")
feat = rf.Dim(64, name="feat")
heads, group, head = rf.Dim(2, name="heads"), rf.Dim(2, name="group"), rf.Dim(32, name="head")
beam = rf.Dim(3, name="beam")
model = rf.Module()
model.embedding = rf.Embedding(vocab, feat)
model.layers = rf.ModuleList(
    rf.GroupedQueryAttention(feat, heads=heads, group=group, head_dim=head, rotary=rf.RotaryEncoding(head))
    for _ in range(2)
)
WEIGHTS = random_weights(model)
WEIGHTS["embedding.weight"] *= 6
PROMPTS = [[5, 9, 70, 2, 33], [8], [*range(3, 43)]]
SPECS = {"prompt": ints(batch, time, sparse_dim=vocab)}


def layers(tokens, axis, caches):
    x = model.embedding(tokens)
    following = []
    for layer, cache in zip(model.layers, caches, strict=True):
        attended, cache = layer(x, axis, state=cache)
        x += attended
        following.append(cache)
    return rf.matmul(x, model.embedding.weight, reduce=feat) / 16, following


def step(token, caches):
    return layers(token, rf.single_step_dim, caches)


def searching(prompt):
    """The prompt's last layer needs no queries, so it reads only a part of what a step merges."""
    _, state = layers(prompt, time, [None, None])
    return {"step": step, "first": rf.gather(prompt, indices=0, axis=time), "state": state, "end": None, "max_steps": 4}


@dimc.export(SPECS, model=model)
def best(prompt):
    _, scores, _ = rf.search.beam_search(**searching(prompt), beam=beam)
    return rf.gather(scores, indices=0, axis=beam)


@dimc.export(SPECS, model=model)
def sampled(prompt):
    return rf.search.sample(**searching(prompt))[0]


@dimc.export(SPECS, model=model)
def last_keys(prompt):
    *_, state = rf.search.greedy(**searching(prompt), return_state=True)
    return state[0].k_accum


def cache_types(export, precision, target="cpu"):
    values = after(traced(export, precision), ["fuse"], target).values()
    return [each.dtype for each in values if each.op.mnemonic == "append" and each.dtype != "int32"]


@pytest.mark.fast
@pytest.mark.parametrize("export", [best, sampled])
def test_caches_take_the_type_of_the_precision(export):
    assert cache_types(export, "float32") == cache_types(export, "bfloat16", "vulkan") == ["float32"] * 4
    assert cache_types(export, "bfloat16") == cache_types(export, "bfloat16", "cuda") == ["bfloat16"] * 4
    assert cache_types(export, "float16") == ["float16"] * 4


@pytest.mark.fast
def test_a_cache_that_is_returned_keeps_its_type():
    assert sorted(cache_types(last_keys, "bfloat16")) == ["bfloat16"] * 3 + ["float32"]


thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("build", "precision", "kind"),
    [
        ("cpu", "bfloat16", "int4"),
        thorough("cpu", "float16", None),
        thorough("cpu", "bfloat16", None),
        thorough("cuda", "bfloat16", "w8a8"),
        thorough("vulkan", "bfloat16", "int4"),
    ],
)
def test_it_agrees_with_numpy(request, build, precision, kind):
    require_device(request, build)
    artifact = compile_for(build, best, weights=WEIGHTS, precision=precision, quantize=kind)
    scores = load(artifact).best(prompt=PROMPTS)["output"]
    # NumPy runs the program before it is fused, so its caches are float32 and its layers apart.
    rounded = trace_build(best, find_target("cpu", None), WEIGHTS, lambda _: None, precision=precision).quantized(kind)
    expected = evaluate(rounded.program, rounded.signatures, rounded.weights).best(prompt=PROMPTS)["output"]
    # A kernel rounds the weights of attention before it normalises them, and NumPy afterwards.
    np.testing.assert_allclose(scores, expected, rtol=float(float_info(precision).eps))


def test_a_step_merges_its_projections_and_the_prompt_reads_their_panels():
    program = after(traced(best), ["fuse"])
    merged = [len(each.op.parts) for each in program.values() if each.op.mnemonic == "concat" and len(each.dims) == 2]
    assert sorted(merged) == [3, 3, 3]
    text = dimc.compile(best, weights=WEIGHTS).text("iree")
    assert "tensor<64x64xf32>" not in text  # No projection is taken out of its panels and packed again.


def test_the_saved_state_holds_the_levels(tmp_path):
    sampler = load(dimc.compile(sampled, weights=WEIGHTS, quantize="int4"))
    dimc.save_state(sampler, path := tmp_path / "state.safetensors")
    saved = safetensors.numpy.load_file(path)
    _, stored = quantize(traced(sampled), WEIGHTS, "int4")
    for name in ("embedding.weight", "layers.1.k.weight", "layers.1.k.weight:zero"):
        np.testing.assert_array_equal(saved[name], stored[name])
    first = sampler.sampled(prompt=PROMPTS)["output"]
    dimc.restore_state(sampler, path)
    np.testing.assert_array_equal(sampler.sampled(prompt=PROMPTS)["output"], first)
