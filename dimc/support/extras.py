"""dimc's optional dependencies."""

from importlib.util import find_spec

from dimc.errors import DimcError


def has_compiler() -> bool:
    """Return whether this is the distribution dimc, and not dimc-runtime."""
    return find_spec("dimc.driver") is not None


def require_compiler(what: str) -> None:
    if not has_compiler():
        raise DimcError(f"{what} needs the compiler; install dimc in place of dimc-runtime")


def require_extra(extra: str, module: str) -> None:
    if find_spec(module):
        return
    if has_compiler():
        remedy = f"dimc[{extra}]"
    elif extra in ("hf", "serve"):
        remedy = module
    else:
        remedy = f"dimc-runtime[{extra}]"
    raise DimcError(f"this needs {module}; install {remedy}")
