"""The members that RETURNN's `Parameter` has beyond dimc's."""

from collections.abc import Sequence
from typing import Any

from dimc.frontend.compat.members import extends
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.tensor import Operand
from dimc.frontend.functional.assignment import with_key


@extends(Parameter)
class CompatibleParameter(Parameter):
    def assign_key(self, axis: Dim | Sequence[Dim], key: Any, key_dim: Any, value: Operand) -> None:
        """Set `self[key] = value` along `axis`. A key is an int, an integer tensor, or a slice with `key_dim`."""
        self.assign(with_key(self, axis, key, key_dim, value))
