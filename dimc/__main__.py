"""The entry to the `dimc` command."""

import argparse
import importlib.util
import sys
from pathlib import Path

from dimc.errors import DimcError


def main() -> None:
    if all(map(importlib.util.find_spec, ["typer", "rich"])):
        from dimc import cli

        return cli.main()
    from dimc.runtime.checking.bundle import replay

    # Where only the runtime is installed, a recorded check is all that the command can do.
    parser = argparse.ArgumentParser(prog="dimc", usage="dimc check DIR; other commands need: pip install typer rich")
    parser.add_argument("command", choices=["check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tolerance", type=float)
    parser.add_argument("--device")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    try:
        return replay(given.folder, given.tolerance, device=given.device, threads=given.threads)
    except DimcError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
