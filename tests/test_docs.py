"""Runs the examples of each page in order, in one folder: `python` blocks, `python file=` blocks and `$` commands."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

import dimc.frontend as rf

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join([sysconfig.get_path("scripts"), str(ROOT / "tools"), os.defpath]))
    names = {}
    for kind, file, text in re.findall(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```", page.read_text(), re.M | re.S):
        if file:
            Path(file).write_text(text)
        elif kind == "python":
            exec(compile(text, str(page), "exec"), names)
        elif kind == "console":
            subprocess.run(["sh", "-ec", re.sub(r"^\$ ", "", text, flags=re.M)], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_name():
    mentioned = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", (ROOT / "docs/reference.md").read_text()))))
    assert set(rf.__all__) - mentioned == set()
