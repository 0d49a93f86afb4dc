"""Random bits, from Threefry. They depend on the seed, the draw's number and the element's coordinates alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import INTEGERS, Array
from dimc.format.manifest import RANDOM_PARAMETERS
from dimc.frontend.core.creation import cast, convert_to_tensor, copy
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.index_arithmetic import positions
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.tensor import Tensor, apply, as_tensor
from dimc.frontend.core.trace import current_trace
from dimc.frontend.functional.joining import stack, unstack
from dimc.ir import ops

Words = tuple[Tensor, Tensor]

# A loaded model's random state is three parameters. No attribute path has a colon.
_SEED_LOW = Parameter([], "int32")
_SEED_HIGH = Parameter([], "int32")
_DRAWS = Parameter([], "int32")
STATE_NAMES = dict(zip((_SEED_LOW, _SEED_HIGH, _DRAWS), RANDOM_PARAMETERS, strict=True))
# The second word of a draw's counter, which keeps the kinds of draws apart.
_RUNNING, _STATIC, _EXPLICIT, _KEYED = range(4)

_default_seed = 0


def set_random_seed(seed: int | Tensor) -> None:
    """In an exported function, start the draws anew from `seed`, which may be a scalar input.

    Outside one, set the seed that models compiled or interpreted from now on begin with. It seeds initial values too.
    """
    if current_trace().is_active:
        for parameter, value in zip(STATE_NAMES, [*_key(seed), convert_to_tensor(0)], strict=True):
            parameter.assign(value)
    else:
        global _default_seed
        _words(seed)  # Refuses what is no integer.
        _default_seed = int(seed) % 2**64


def get_random_state() -> Tensor:
    """The seed and the number of draws so far, as three int32."""
    return stack(list(STATE_NAMES), out_dim=Dim(len(STATE_NAMES), name="random_state"))[0]


def set_random_state(state: Tensor) -> None:
    """Restore the random state from a result of `get_random_state`."""
    if as_tensor(state).dtype != "int32" or [dim.dimension for dim in state.dims] != [len(STATE_NAMES)]:
        raise DimcError(f"a random state is {len(STATE_NAMES)} int32 along one dim, not {state.type}")
    for parameter, value in zip(STATE_NAMES, unstack(state, axis=state.dims[0]), strict=True):
        parameter.assign(value)


def default_seed() -> int:
    return _default_seed


@contextmanager
def scoped_seed() -> Iterator[None]:
    """Restore the default seed after this block, so that one model file's seed does not become the next one's."""
    before = _default_seed
    try:
        yield
    finally:
        set_random_seed(before)


def initial_state(seed: int) -> dict[str, Array]:
    return dict(zip(STATE_NAMES.values(), map(np.asarray, [*_words(seed), np.int32(0)]), strict=True))


def _words(seed: Any) -> Array:
    if not isinstance(seed, Integral):
        raise DimcError(f"a seed is an integer, not {seed!r}")
    return np.array([int(seed) % 2**64], "<u8").view("<i4")


def _key(seed: Any) -> Words:
    """Make a key of a number, a scalar tensor or several numbers."""
    if isinstance(seed, Tensor):
        if seed.dims or seed.dtype not in INTEGERS:
            raise DimcError(f"a seed is an integer scalar, not {seed.type}")
        return _halves(seed)
    first, *others = (tuple(map(convert_to_tensor, _words(each))) for each in (seed if np.ndim(seed) else [seed]))
    return _absorb((first[0], first[1]), [word for words in others for word in words])


def _absorb(key: Words, words: Sequence[Tensor]) -> Words:
    """Mix words into a key.

    Each pair of words is a counter, whose encryption is the key for the next. An odd count begins with 0.
    """
    padded = [convert_to_tensor(0)] * (len(words) % 2) + list(words)
    for counter in zip(padded[::2], padded[1::2], strict=True):
        key = apply(ops.Threefry(0), *key, *counter), apply(ops.Threefry(1), *key, *counter)
    return key


def random_words(
    dims: Sequence[Dim],
    seed: Any,
    algorithm: str | None,
    explicit_state: Tensor | None,
    auto_update_state: bool | None,
    static: bool | None,
) -> Words:
    """Draw 64 random bits for each element."""
    if algorithm not in (None, "auto", "threefry"):
        raise DimcError(f'dimc\'s random generator is "threefry", not {algorithm!r}')
    trace = current_trace()
    if not trace.is_active:
        raise DimcError("random numbers are drawn inside an exported function; for initial values there is rf.init")
    key = (_SEED_LOW, _SEED_HIGH) if seed is None else _key(seed)
    if explicit_state is not None:
        key = _key(0 if seed is None else seed)
        counter = _advance(explicit_state, auto_update_state)
    elif static:
        if seed is None:
            trace.static_draws += 1
        number = trace.static_draws if seed is None else 0
        counter = [convert_to_tensor(number), convert_to_tensor(_STATIC)]
    else:
        counter = [copy(_DRAWS), convert_to_tensor(_RUNNING)]
        _DRAWS.assign_add(1)
    return _absorb(_absorb(key, counter), [positions(dim) for dim in dims])


def keyed_words(seed: int | Tensor, counters: Sequence[Tensor]) -> Words:
    """Return 64 random bits that depend only on the seed and the counters. The seed may have dims."""
    if isinstance(seed, Tensor) and seed.dtype not in INTEGERS:
        raise DimcError(f"seeds are integers, not {seed.type}")
    return _absorb(_halves(seed) if isinstance(seed, Tensor) else _key(seed), [convert_to_tensor(_KEYED), *counters])


def _halves(seed: Tensor) -> Words:
    return cast(seed, "int32"), cast(seed // 2**32 if seed.dtype == "int64" else -cast(seed < 0, "int32"), "int32")


def _advance(state: Tensor, auto_update: bool | None) -> list[Tensor]:
    """Return the words of a state that the caller keeps, and count this draw in its first element."""
    if len(state.dims) > 1 or state.dtype not in INTEGERS:
        raise DimcError(f"explicit_state is an integer scalar or vector, not {state.type}")
    numbers = unstack(state, axis=state.dims[0]) if state.dims else [state]
    words = [*(word for number in numbers for word in _key(number)), convert_to_tensor(_EXPLICIT)]
    if isinstance(state, Parameter) and auto_update is not False:
        state.assign_add(cast(positions(state.dims[0]) == 0, state.dtype) if state.dims else 1)
    elif auto_update:
        raise DimcError("auto_update_state needs an explicit_state that is a Parameter")
    return words
