"""What the simulator's tests share."""

import os
import subprocess
import sys
from pathlib import Path

HOPPER = Path(__file__).with_name("hopper.ptx").read_text()


def alone(code, **variables):
    """Runs code in a process of its own, since a fault in a kernel ends it, and the settings last for a process."""
    command = [sys.executable, "-c", f"from tests.support.cuda_driver import *\n{code}"]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=os.environ | variables, capture_output=True, text=True, check=False)


def report_of(code):
    """What the simulator says about code that must fail."""
    finished = alone(code)
    assert finished.returncode
    return finished.stderr.partition("Traceback")[0]
