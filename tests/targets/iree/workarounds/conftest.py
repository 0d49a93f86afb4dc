import pytest

from dimc.targets.gpu import table
from dimc.targets.iree.rules import RULES


@pytest.fixture
def by_iree(monkeypatch):
    """IREE gets all gathers, concatenations and reductions, as it otherwise gets those of some dtypes."""
    monkeypatch.setattr(table, "with_maps", lambda rules, _: rules)
    monkeypatch.setattr(table, "lower_reduce", lambda _, low, op, value: RULES[type(op)](low, op, value))
