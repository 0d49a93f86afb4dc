"""dimc's optional dependencies."""

from importlib.util import find_spec

from dimc.errors import DimcError


def require_extra(extra: str, module: str) -> None:
    if not find_spec(module):
        raise DimcError(f"this needs {module}; install dimc[{extra}]")
