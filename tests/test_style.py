"""The conventions of CONTRIBUTING.md that ruff has no rule for."""

import ast
from collections import Counter
from pathlib import Path

import pytest

pytestmark = pytest.mark.fast

ROOT = Path(__file__).parent.parent
SOURCES = sorted((ROOT / "dimc").rglob("*.py"))
TREES = {path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8")) for path in SOURCES}


def binds_several_values(node):
    """A swap is one action, and so is unpacking what one call returns."""
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return [*map(ast.unparse, targets)] != [*map(ast.unparse, reversed(values))]
        case ast.Assign([_, _, *_]):
            return True
    return False


def is_truth_value(node):
    match node:
        case ast.Compare() | ast.BoolOp(ast.And()) | ast.UnaryOp(ast.Not()) | ast.Call(ast.Name("bool" | "isinstance")):
            return True
        case ast.Name(name) | ast.Attribute(attr=name):
            return name.startswith(("is_", "has_"))
    return False


def multiplies_by_a_truth_value(node):
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult) and is_truth_value(node.right)


@pytest.mark.parametrize("is_fault", [binds_several_values, multiplies_by_a_truth_value])
def test_one_statement_does_one_thing(is_fault):
    faults = [f"{path}:{node.lineno}" for path, tree in TREES.items() for node in ast.walk(tree) if is_fault(node)]
    assert faults == []


def test_no_two_classes_share_a_name():
    classes = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    names = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in names.items() if count > 1] == []


def test_a_folder_can_be_taken_in_at_a_glance():
    sizes = Counter(path.parent for path in TREES)
    assert {str(folder): size for folder, size in sizes.items() if size > 20} == {}


def test_no_docstring_opens_in_mid_thought():
    kinds = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    docstrings = [
        (path, ast.get_docstring(node))
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, kinds)
    ]
    openings = ("Of ", "It ", "Its ", "Those ", "With ", "Without ", "Unless ", "As ", "So ")
    assert [f"{path}: {text}" for path, text in docstrings if text and text.startswith(openings)] == []
