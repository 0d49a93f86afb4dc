"""Lists the config keys that a checkout of RETURNN reads and that dimc's table lacks. It parses, and imports nothing.

python tools/check_returnn_keys.py CHECKOUT
"""

import argparse
import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from dimc.returnn.config import ReturnnConfig
from dimc.returnn.keys import KNOWN

# What runs with the PyTorch backend, apart from the datasets.
PARTS = ("*.py", *(f"{each}/**/*.py" for each in ("engine", "frontend", "tensor", "torch", "util")))
ONLY_FOR_TENSORFLOW = ("pretrain.py",)


def keys_in(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(owner, method), [ast.Constant(str(key)), *_]):
                is_read = hasattr(ReturnnConfig, method) and method not in ("set", "update")
                is_of_config = "config" in ast.unparse(owner) or "typed" in method
                if (is_read and is_of_config) or ast.unparse(owner).endswith("typed_dict"):
                    yield key
            case ast.Call(_, [ast.Name("config"), ast.Constant(str(key))]):
                yield key
            case ast.Compare(ast.Constant(str(key)), [ast.In()], [ast.Attribute(attr="typed_dict")]):
                yield key
            case ast.keyword("func_name", ast.Constant(str(function))):
                yield f"rf_use_mask_{function}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    package = parser.parse_args().checkout / "returnn"
    paths = [path for part in PARTS for path in package.glob(part) if path.name not in ONLY_FOR_TENSORFLOW]
    found = {key: path for path in paths for key in keys_in(ast.parse(path.read_bytes()))}
    if not found:
        sys.exit(f"{package} is not RETURNN's source")
    unknown = sorted(found.keys() - KNOWN)
    for key in unknown:
        print(f"{found[key]}: {key}")
    print(f"RETURNN reads {len(found)} keys, of which the table lacks {len(unknown)}")
    sys.exit(bool(unknown))


if __name__ == "__main__":
    main()
