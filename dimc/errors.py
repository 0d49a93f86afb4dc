"""The one exception that users see, and how it comes to name their source line."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_PACKAGE = str(Path(__file__).parent / "_").removesuffix("_")
# "<string>" is where the generated methods of a dataclass are.
_LIBRARIES = ("<frozen", "<string>", *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class DimcError(Exception):
    """A mistake in a model, its weights, an input or an option. The message says how to fix it."""

    def __init__(self, message: str, *, where: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.where = where

    def __str__(self) -> str:
        return f"{self.where}: {self.message}" if self.where else self.message


class OutOfMemoryError(DimcError):
    """A call needed more memory than its device had. A smaller one may still succeed."""


class DeviceError(DimcError):
    """A call failed through no fault of its inputs. Later ones will most likely fail too."""


class QueueFullError(DimcError):
    """The queue is full. The request was not taken, and can be tried again later."""


def is_ours(filename: str) -> bool:
    """Return whether a file is dimc's own.

    The model families count as a user's code, so that a profile names their lines.
    """
    return filename.startswith(_PACKAGE) and not filename.startswith(f"{_PACKAGE}models")


def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES)


def listing(heading: str, problems: Sequence[str], most: int = 20) -> DimcError:
    lines = [heading, *problems[:most]]
    if len(problems) > most:
        lines.append(f"and {len(problems) - most} more")
    return DimcError("\n  ".join(lines))


def suggest(name: str, known: Iterable[str]) -> str:
    """A " (did you mean ...?)" to append to a message, or nothing if no known name is near."""
    near = difflib.get_close_matches(name, list(known), n=1)
    return f" (did you mean {near[0]!r}?)" if near else ""


@contextmanager
def blame_user_code(fallback: str | None = None) -> Iterator[None]:
    """Turn whatever the user's code raises into a `DimcError` that names its deepest line."""
    try:
        yield
    except DimcError as error:
        error.where = error.where or _user_line(error) or fallback
        raise
    except SyntaxError as error:
        where = f"{error.filename}:{error.lineno}" if error.filename else _user_line(error) or fallback
        raise DimcError(f"SyntaxError: {error.msg}", where=where) from error
    except (Exception, SystemExit) as error:
        raise DimcError(f"{type(error).__name__}: {error}", where=_user_line(error) or fallback) from error


def _user_line(error: BaseException) -> str | None:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_ours(frame.filename)]
    # A model may itself be an installed package, so a library's line is the second choice.
    frames = [frame for frame in frames if not is_library(frame.filename)] or frames
    frames = [frame for frame in frames if not frame.filename.endswith("contextlib.py")]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else None
