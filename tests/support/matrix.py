"""Selections from a product of cases and backends. `pytest --exhaustive` runs the whole product."""

import functools

import pytest

exhaustive = functools.partial(pytest.param, marks=[pytest.mark.thorough, pytest.mark.exhaustive])


def covering(**names_by_backend):
    """Parametrize `backend` and `name`. A pair that is not listed is exhaustive."""
    names = dict.fromkeys(name for own in names_by_backend.values() for name in own)
    pairs = [
        (backend, name) if name in own else exhaustive(backend, name)
        for backend, own in names_by_backend.items()
        for name in names
    ]
    return pytest.mark.parametrize(("backend", "name"), pairs, indirect=["backend"])
