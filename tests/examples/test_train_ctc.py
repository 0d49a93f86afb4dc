import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_ctc.py"


@pytest.mark.thorough
def test_it_learns():
    output = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"without an error: ([\d.]+)%", output)[1]) > 90
