"""Runs the examples of each page in order, in one folder: `python` blocks, `python file=` blocks and `$` commands.

An `mlir` block holds lines of what the commands before it printed.
"""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.support.filecheck import assert_lines
from tests.support.hub import require_hub

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
HUB_PAGES = "README.md agents.md chat.md checkpoints.md embeddings.md fine-tuning.md gpu.md speech.md".split()
SLOW_PAGES = (
    *HUB_PAGES,
    "loops.md",
    "pytorch.md",
    "serving.md",
    "sharding.md",
    "streams.md",
    "training.md",
    "usage.md",
    "xla.md",
)


def _marked(page):
    return pytest.param(page, marks=[pytest.mark.thorough] if page.name in SLOW_PAGES else [])


@pytest.mark.parametrize("page", [*map(_marked, PAGES)], ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    if page.name in HUB_PAGES:
        require_hub("sentence-transformers/all-MiniLM-L6-v2", "config.json")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join([sysconfig.get_path("scripts"), str(ROOT / "tools"), os.defpath]))
    names = {}
    printed = ""
    for kind, file, text in re.findall(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```", page.read_text(), re.M | re.S):
        if file:
            Path(file).write_text(text)
        elif kind == "python":
            exec(compile(text, str(page), "exec"), names)
        elif kind == "console":
            script = re.sub(r"^\$ ", "", text, flags=re.M)
            printed = subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout
        elif kind == "mlir":
            assert_lines(printed, text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
