"""The `dimc` command."""

import logging
import sys
import warnings
from typing import Annotated

import typer

import dimc
from dimc.cli.check import check_command
from dimc.cli.compile import compile_command
from dimc.cli.inspect import inspect_command
from dimc.cli.plan import plan_command
from dimc.cli.profile import profile_command
from dimc.cli.run import run_command
from dimc.cli.serve import serve_command
from dimc.errors import DimcError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("compile")(compile_command)
app.command("inspect")(inspect_command)
app.command("plan")(plan_command)
app.command("run")(run_command)
app.command("check")(check_command)
app.command("profile")(profile_command)
app.command("serve")(serve_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dimc {dimc.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log each stage of a build, with its time.")] = False,
) -> None:
    """Compile tensor programs with named dims, and run them."""
    if verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("dimc").setLevel(logging.INFO)


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"note: {message}", file=sys.stderr)


def main() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = _print_warning
        try:
            app()
        except DimcError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(1)
        except ModuleNotFoundError as error:
            print(f"error: this command needs {error.name}; install dimc with its dependencies", file=sys.stderr)
            sys.exit(1)
