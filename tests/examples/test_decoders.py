"""The two decoders as scripts, with their real weights. tools/bench.py compares them with transformers."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.hub import require_hub

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore")]


def script(name, repository, folder):
    require_hub(repository, "model.safetensors")
    subprocess.run([sys.executable, "-m", "dimc", "compile", EXAMPLES / name, "-o", folder / "model.vmfb"], check=True)
    command = [sys.executable, EXAMPLES / name, folder / "model.vmfb"]
    return lambda *arguments: subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)


def test_smollm(tmp_path):
    run = script("smollm.py", "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path)
    lines = run("What is the capital of France?", "Name three fruits.", "--max-new-tokens=12").stdout.splitlines()
    assert lines[1::2][:2] == ["  The capital of France is Paris.", "  Here are three fruits:"]


def test_whisper(tmp_path):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng makes the speech")
    run = script("whisper.py", "openai/whisper-tiny", tmp_path)
    texts = {tmp_path / "short.wav": "Hello world.", tmp_path / "long.wav": "It rained for seven days in the village."}
    for path, text in texts.items():
        subprocess.run(["espeak-ng", "-s", "150", "-w", path, text], check=True)
    for options in ([], ["--beam"]):
        short, long = run(*texts, *options).stdout.lower().splitlines()
        assert short.startswith("hello world")
        assert "days in the village" in long
    assert "error: cannot read" in run(tmp_path / "model.vmfb").stderr
