"""Usage: python -m tools.amxsim COMMAND...   Runs the command as if this CPU had AMX."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.amxsim import build

if len(sys.argv) < 2:
    sys.exit(__doc__)
with tempfile.TemporaryDirectory() as folder:
    preloaded = f"{build(Path(folder))} {os.environ.get('LD_PRELOAD', '')}"
    sys.exit(subprocess.call(sys.argv[1:], env=os.environ | {"LD_PRELOAD": preloaded}))
