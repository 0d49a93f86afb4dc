"""The public names: each is documented, and the reference gives its true signature."""

import inspect
import pickle
import re
from functools import reduce
from importlib import metadata
from pathlib import Path

import pytest

import dimc
import dimc.frontend as rf

pytestmark = pytest.mark.fast

REFERENCE = (Path(__file__).parent.parent / "docs/reference.md").read_text(encoding="utf-8")


def public(module):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from public(member)
        elif callable(member):
            yield name, member


CALLABLES = [*public(dimc), *public(rf)]
FIRST_COLUMNS = re.findall(r"^\| (`.*?) \|", REFERENCE, re.MULTILINE)
SIGNATURES = [each for column in FIRST_COLUMNS for each in re.findall(r"`([\w.]+)\(([^`]*)\)`", column)]


def test_every_callable_has_its_own_name_and_a_docstring():
    assert [name for name, each in CALLABLES if each.__name__ != name or not each.__doc__] == []


def test_every_method_has_a_docstring():
    classes = [each for _, each in CALLABLES if inspect.isclass(each)]
    methods = [pair for each in classes for pair in inspect.getmembers(each, inspect.isfunction)]
    own = [each for name, each in methods if each.__module__.startswith("dimc") and not name.startswith("_")]
    assert [each.__qualname__ for each in own if not inspect.getdoc(each)] == []


def test_every_callable_can_be_pickled():
    assert [name for name, each in CALLABLES if pickle.loads(pickle.dumps(each)) is not each] == []
    assert rf.build_dict(rf.gelu) == {"class": "rf.gelu"}


def test_the_version_is_that_of_the_package():
    assert dimc.__version__ == metadata.version("dimc")


def test_the_reference_has_every_name():
    mentioned = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", REFERENCE))))
    assert set(rf.__all__) - mentioned == set()


@pytest.mark.parametrize(("name", "arguments"), SIGNATURES, ids=[name for name, _ in SIGNATURES])
def test_the_reference_gives_true_signatures(name, arguments):
    """It may leave out what is optional, and `...` stands for anything."""
    parameters = inspect.signature(reduce(getattr, name.split("."), rf)).parameters
    words = arguments.split(", ") if arguments else []
    named = [word.lstrip("*") for word in words if word not in ("*", "...")]
    assert set(named) <= set(parameters)

    positional = [each.name for each in parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
    leading = re.split(r"\*|\.\.\.", arguments)[0].replace(",", " ").split()
    assert leading == positional[: len(leading)]

    if "..." not in words:
        is_needed = [each for each in parameters.values() if each.default is each.empty]
        assert {each.name for each in is_needed if each.kind is not each.VAR_KEYWORD} <= set(named)
