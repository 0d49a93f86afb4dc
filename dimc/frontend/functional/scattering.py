"""Reducing elements into bins by index."""

from collections.abc import Callable, Sequence

from dimc.errors import DimcError, suggest
from dimc.frontend.core.arithmetic import broadcasting, maximum, where
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor, ones, ones_like, widened
from dimc.frontend.core.dims import Dim, as_dims
from dimc.frontend.core.index_arithmetic import as_index, read
from dimc.frontend.core.ragged import as_dense, as_ragged, with_lengths_of
from dimc.frontend.core.tensor import Operand, Tensor, apply, as_tensor
from dimc.frontend.functional.activations import exp, is_finite, log
from dimc.frontend.functional.indexing import indexed_dim
from dimc.frontend.functional.numbering import numbering
from dimc.frontend.functional.reductions import Axes
from dimc.frontend.functional.shape import expand_dims, merged_dim, split_dims
from dimc.ir import ops


class _Bins:
    """Where the elements of a source go."""

    def __init__(self, index: Tensor, dims: Sequence[Dim], bins: Dim) -> None:
        self.index = index
        self.dims = tuple(dims)
        self.bins = bins

    def reduced(self, kind: str, source: Tensor) -> Tensor:
        source = expand_dims(source, [dim for dim in self.index.dims if dim not in source.dims])
        return apply(ops.Scatter(kind, self.dims, self.bins), source, self.index)

    def spread(self, by_bin: Tensor) -> Tensor:
        """Return, for each element, the value of its bin."""
        return read(by_bin, {self.bins: self.index})

    def counts(self) -> Tensor:
        return self.reduced("sum", ones_like(self.index))

    def logsumexp(self, source: Tensor) -> Tensor:
        largest = self.reduced("max", source)
        shift = where(is_finite(largest), largest, 0)
        return log(self.reduced("sum", exp(source - self.spread(shift)))) + shift

    def first_extreme(self, kind: str, source: Tensor) -> Tensor:
        is_extreme = (source == self.spread(self.reduced(kind, source))) | (source != source)
        return self.reduced("min", where(is_extreme, numbering(self.dims).numbers(), 2**31 - 1))


_MODES: dict[str, Callable[[_Bins, Tensor], Tensor]] = {
    "sum": lambda bins, x: bins.reduced("max" if x.dtype == "bool" else "sum", x),
    "max": lambda bins, x: bins.reduced("max", x),
    "min": lambda bins, x: bins.reduced("min", x),
    "mean": lambda bins, x: bins.reduced("sum", as_float(x)) / maximum(bins.counts(), 1),
    "logsumexp": lambda bins, x: bins.logsumexp(as_float(x)),
    "logmeanexp": lambda bins, x: bins.logsumexp(as_float(x)) - log(maximum(bins.counts(), 1)),
    "argmax": lambda bins, x: bins.first_extreme("max", x),
    "argmin": lambda bins, x: bins.first_extreme("min", x),
}


@broadcasting()
def scatter(
    source: Tensor,
    *,
    indices: Tensor,
    indices_dim: Axes,
    mode: str = "sum",
    fill_value: Operand | None = None,
    out_dim: Axes | None = None,
    use_mask: bool | None = None,
) -> Tensor:
    """Reduce the elements along `indices_dim` into the bins of `out_dim` that `indices` name, as `mode` says.

    `mode` is "sum", "mean", "max", "min", "logsumexp", "logmeanexp", "argmax" or "argmin". An index outside `out_dim`
    is dropped. An untouched bin holds `fill_value`: by default the mode's identity, or -1 for argmax and argmin.
    """
    if mode not in _MODES:
        raise DimcError(f"scatter has no mode {mode!r}{suggest(mode, _MODES)}")
    dims: Sequence[Dim] = as_dims(indices_dim, "indices_dim")
    out_dims = as_dims(out_dim or indexed_dim(None, as_tensor(indices), "scatter needs out_dim="), "out_dim")
    index = as_index(indices, "scatter's indices")
    values = widened(source)
    index = with_lengths_of(index, dims, "scatter's index")
    if use_mask is False:
        values = expand_dims(values, [dim for dim in index.dims if dim not in values.dims])
        (values, _) = as_dense(values, dims)
        (index, dims) = as_dense(index, dims)
    bins = _Bins(index, dims, merged_dim(out_dims, None))
    result = _MODES[mode](bins, values)
    gives_indices = mode.startswith("arg")
    if fill_value is not None or gives_indices:
        filler = convert_to_tensor(-1 if fill_value is None else fill_value, dtype=result.dtype)
        result = where(bins.counts() > 0, result, filler).copy_transpose(result.dims)
    result = cast(result, source.dtype) if result.dtype == widened(source).dtype and not gives_indices else result
    result = as_ragged(result).labelled_like(source)
    if gives_indices:
        result.sparse_dim = as_dims(indices_dim, "indices_dim")[0] if len(dims) == 1 else None
    if len(out_dims) > 1:
        return split_dims(result, axis=bins.bins, dims=out_dims, pad_to_multiples=False)
    return result


def scatter_argmax(
    source: Tensor, *, indices: Tensor, indices_dim: Axes, invalid_idx: int = -1, out_dim: Axes | None = None
) -> Tensor:
    """`scatter` with the mode "argmax". An untouched bin holds `invalid_idx`."""
    return scatter(
        source, indices=indices, indices_dim=indices_dim, mode="argmax", fill_value=invalid_idx, out_dim=out_dim
    )


def scatter_logsumexp(
    source: Tensor,
    *,
    indices: Tensor,
    indices_dim: Axes,
    mode: str = "logsumexp",
    fill_value: Operand | None = None,
    out_dim: Axes | None = None,
    use_mask: bool | None = None,
) -> Tensor:
    """`scatter` with the mode "logsumexp"."""
    return scatter(
        source,
        indices=indices,
        indices_dim=indices_dim,
        mode=mode,
        fill_value=fill_value,
        out_dim=out_dim,
        use_mask=use_mask,
    )


def scatter_logmeanexp(
    source: Tensor,
    *,
    indices: Tensor,
    indices_dim: Axes,
    mode: str = "logmeanexp",
    fill_value: Operand | None = None,
    out_dim: Axes | None = None,
    use_mask: bool | None = None,
) -> Tensor:
    """`scatter` with the mode "logmeanexp"."""
    return scatter(
        source,
        indices=indices,
        indices_dim=indices_dim,
        mode=mode,
        fill_value=fill_value,
        out_dim=out_dim,
        use_mask=use_mask,
    )


def scatter_mean(
    source: Tensor,
    *,
    indices: Tensor,
    indices_dim: Axes,
    mode: str = "mean",
    fill_value: Operand | None = None,
    out_dim: Axes | None = None,
    use_mask: bool | None = None,
) -> Tensor:
    """`scatter` with the mode "mean"."""
    return scatter(
        source,
        indices=indices,
        indices_dim=indices_dim,
        mode=mode,
        fill_value=fill_value,
        out_dim=out_dim,
        use_mask=use_mask,
    )


def scatter_count(
    *,
    indices: Tensor,
    indices_dim: Axes,
    fill_value: Operand | None = None,
    out_dim: Axes | None = None,
    use_mask: bool | None = None,
) -> Tensor:
    """Count how many of the indices name each bin."""
    return scatter(
        ones(as_tensor(indices).dims, dtype="int32"),
        indices=indices,
        indices_dim=indices_dim,
        fill_value=fill_value,
        out_dim=out_dim,
        use_mask=use_mask,
    )
