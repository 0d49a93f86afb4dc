"""Rules for matrix products, attention, norms and recurrent layers. Each stays whole, and so reaches its kernel."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import dimc.frontend as rf
from dimc.frontend.core.index_arithmetic import positions as indices_along
from dimc.pytorch.positional import Positional, common_axes
from dimc.pytorch.rules.registry import AtenCall, require, rule


@rule("linear")
def _linear(call: AtenCall, x: Positional, weight: Positional, bias: Positional | None = None) -> Positional:
    out, depth = weight.axes
    rows = x.axes[:-1]
    out = out and (call.sizes.dim(call.sizes.size(out), rows) if out in rows else out)
    depth = depth if depth and depth not in (*rows, out) else call.sizes.dim(call.sizes.size(depth), [*rows, out])
    product = rf.matmul(x.spread([*rows, depth], depth), weight.spread([out, depth], depth), reduce=depth)
    return Positional(product + bias.renamed([out]) if bias else product, [*rows, out])


@rule("matmul mm bmm")
def _matmul(call: AtenCall, left: Positional, right: Positional) -> Positional:
    """Translate `matmul`. A vector counts as a matrix of one row on the left, and of one column on the right."""
    *outer, rows, depth = left.axes if len(left.axes) > 1 else [None, *left.axes]
    *other, _, columns = right.axes if len(right.axes) > 1 else [*right.axes, None]
    *outer, rows, columns = common_axes(call.sizes, [[*outer, rows, None], [*other, None, columns]])
    taken = [*outer, rows, columns]
    depth = depth if depth and depth not in taken else call.sizes.dim(call.sizes.size(depth), taken)
    factors = (
        left.spread([*outer, rows, depth], depth),
        right.spread([*outer, depth, columns][: None if len(right.axes) > 1 else -1], depth),
    )
    kept = [dim for dim, each in ((rows, left), (columns, right)) if len(each.axes) > 1]
    return Positional(rf.matmul(*factors, reduce=depth), [*outer, *kept])


@rule("addmm")
def _addmm(
    call: AtenCall, bias: Positional, left: Positional, right: Positional, beta: float = 1, alpha: float = 1
) -> Positional:
    product = _matmul(call, left, right)
    total = product.tensor if alpha == 1 else product.tensor * alpha
    added = bias.renamed(product.axes)
    return Positional(total + (added if beta == 1 else added * beta) if beta else total, product.axes)


@rule("scaled_dot_product_attention")
def _attention(
    call: AtenCall,
    query: Positional,
    key: Positional,
    value: Positional,
    attn_mask: Positional | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Positional:
    """Translate `scaled_dot_product_attention`."""
    require(not dropout_p, "dropout, which the model's eval() turns off,")
    sizes = call.sizes
    query, (queries, features) = query.along(-2, -1)
    if enable_gqa:
        key, value = (_repeated_heads(call, each, query.axes[-3]) for each in (key, value))
    outer = common_axes(sizes, [each.axes[:-2] for each in (query, key, value)], [queries, features])
    keys = sizes.dim(sizes.size(key.axes[-2]), [*outer, queries, features])
    width = sizes.dim(sizes.size(value.axes[-1]), [*outer, queries, keys])
    mask = attn_mask.renamed([*outer, queries, keys]) if attn_mask else None
    is_flags = mask is not None and mask.dtype == "bool"
    bias = None if mask is None or keys not in mask.dims else rf.where(mask, 0.0, -math.inf) if is_flags else mask
    attended = rf.dot_attention(
        query.renamed([*outer, queries, features]),
        key.spread([*outer, keys, features], keys, features),
        value.spread([*outer, keys, width], keys, width),
        key_dim=features,
        axis=keys,
        scale=scale,
        bias=bias,
        causal_query_spatial_dim=queries if is_causal else None,
    )
    if mask is not None and is_flags:  # A query that sees no key gets zeros.
        attended = rf.where(rf.reduce_any(mask, axis=keys) if keys in mask.dims else mask, attended, 0.0)
    return Positional(attended, [*outer, queries, width])


def _repeated_heads(call: AtenCall, x: Positional, heads: rf.Dim | None) -> Positional:
    own = x.axes[-3]
    if own is None or heads is None or own.size == heads.size:
        return x
    x, _ = x.along(-3)
    new = call.sizes.dim(call.sizes.size(heads), x.axes)
    return x.replacing(
        rf.gather(x.tensor, indices=indices_along(new) // (heads.size // own.size), axis=own), [-3], [new]
    )


def _affine(
    x: Positional, normalized: rf.Tensor, end: int | None, weight: Positional | None, bias: Positional | None
) -> Positional:
    """Apply a norm's weight and bias. The weight and the bias lie along the axes before `end`."""
    scaled = normalized * weight.renamed(x.axes[:end]) if weight else normalized
    return Positional(scaled + bias.renamed(x.axes[:end]) if bias else scaled, x.axes)


@rule("layer_norm")
def _layer_norm(
    call: AtenCall,
    x: Positional,
    shape: Sequence[Any],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Positional:
    x, axes = x.along(*range(-len(shape), 0))
    return _affine(x, rf.normalize(x.tensor, axis=axes, epsilon=eps), None, weight, bias)


@rule("group_norm")
def _group_norm(
    call: AtenCall, x: Positional, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Positional:
    x, (channels, *spatial) = x.along(*range(1, len(x.axes)))
    parts = [rf.Dim(groups, name="groups"), rf.Dim(channels.size // groups, name="group")]
    normalized = rf.normalize(
        rf.split_dims(x.tensor, axis=channels, dims=parts), axis=[parts[1], *spatial], epsilon=eps
    )
    return _affine(x, rf.merge_dims(normalized, dims=parts, out_dim=channels)[0], 2, weight, bias)


@rule("instance_norm")
def _instance_norm(
    call: AtenCall,
    x: Positional,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    is_own: bool,
    _: float,
    eps: float,
    *__: Any,
) -> Positional:
    if not is_own:
        return _batch_norm(call, x, weight, bias, mean, variance, 0, eps)[0]
    x, spatial = x.along(*range(2, len(x.axes)))
    return _affine(x, rf.normalize(x.tensor, axis=spatial, epsilon=eps), 2, weight, bias)


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    call: AtenCall, x: Positional, weight: Any, bias: Any, mean: Positional, variance: Positional, _: float, eps: float
) -> list[Positional]:
    channels = x.axes[:2]
    normalized = (x.tensor - mean.renamed(channels)) * rf.rsqrt(variance.renamed(channels) + eps)
    return [_affine(x, normalized, 2, weight, bias)]


@rule("dimc.recurrent")
def _recurrent(
    call: AtenCall,
    x: Positional,
    starts: Sequence[Positional],
    weights: Sequence[Positional],
    has_bias: bool,
    layers: int,
    directions: int,
    kind: str,
) -> list[Positional]:
    """Translate an LSTM, a GRU or a plain RNN.

    `x` is [time, row, feature]. An LSTM has two `starts`, and the others one.
    """
    x, (time, features) = x.along(0, 2)
    rows = x.axes[1]
    hidden = rf.Dim(int(call.sizes.size(starts[0].axes[2])), name="hidden")
    cells = rf.Dim(layers * directions, name="cells")
    count = 4 if has_bias else 2
    require(len(weights) == count * cells.size, "an LSTM with projections")
    source = x.tensor
    ends = []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            number = layer * directions + direction
            cell = _cell(kind, features, hidden, weights[count * number :][:count])
            firsts = (
                rf.gather(each.spread([cells, rows, hidden], cells, hidden), indices=number, axis=cells)
                for each in starts
            )
            turned = partial(rf.reverse_sequence, axis=time) if direction else rf.identity
            output, last = cell(turned(source), state=rf.State(dict(zip("hc", firsts, strict=False))), spatial_dim=time)
            outputs.append((turned(output), hidden))
            ends.append(last)
        source, features = rf.concat(*outputs, out_dim=rf.Dim(directions * hidden.size, name="features"))
    lasts = (rf.stack([each[name] for each in ends], out_dim=cells)[0] for name in "hc"[: len(starts)])
    return [Positional(source, [time, rows, features]), *(Positional(each, [cells, rows, hidden]) for each in lasts)]


def _elman(
    kind: str,
    features: rf.Dim,
    hidden: rf.Dim,
    weights: Sequence[Positional],
    x: rf.Tensor,
    *,
    state: rf.State,
    spatial_dim: rf.Dim,
) -> tuple[rf.Tensor, rf.State]:
    """Run one layer of `nn.RNN`, for which the frontend has no layer."""
    earlier = rf.Dim(hidden.size, name="earlier")
    inputs = rf.matmul(x, weights[0].spread([hidden, features], features), reduce=features)
    inputs = sum((each.renamed([hidden]) for each in weights[2:]), inputs)
    recurrent = weights[1].spread([hidden, earlier], earlier)

    def step(timestep: rf.Tensor, last: rf.Tensor) -> tuple[rf.Tensor, rf.Tensor]:
        total = timestep + rf.matmul(rf.replace_dim(last, in_dim=hidden, out_dim=earlier)[0], recurrent, reduce=earlier)
        new = rf.tanh(total) if kind == "rnn_tanh" else rf.relu(total)
        return new, new

    first = rf.full(dims=inputs.remaining_dims(spatial_dim), fill_value=state.h)
    outputs, last, _ = rf.scan(spatial_dim=spatial_dim, xs=inputs, ys=first, initial=first, body=step)
    return outputs, rf.State(h=last)


def _cell(kind: str, features: rf.Dim, hidden: rf.Dim, weights: Sequence[Positional]) -> Any:
    """Make one direction of one recurrent layer from PyTorch's weights."""
    if kind.startswith("rnn"):
        return partial(_elman, kind, features, hidden, weights)
    is_lstm = kind == "lstm"
    cell: Any = (rf.LSTM if is_lstm else rf.GRU)(features, hidden, with_bias=len(weights) > 2)
    gates = cell.ff_weight.dims[0]
    cell.ff_weight = weights[0].spread([gates, features], features)
    cell.rec_weight = weights[1].spread([gates, hidden], hidden)
    biases = [each.renamed([gates]) for each in weights[2:]]
    if biases:
        cell.bias = biases[0] + biases[1] if is_lstm else biases[0]
        cell.rec_bias = biases[1]
    return cell
