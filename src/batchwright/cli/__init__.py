"""The `batchwright` command."""

import sys
import warnings
from typing import Annotated

import typer

import batchwright
from batchwright._engine.core.errors import printable
from batchwright.cli import checking, choosing, exporting, preparing, viewing
from batchwright.cli.flags import with_flags

__all__ = ["main"]

_app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    preparing.prepare,
    checking.stats,
    viewing.show,
    viewing.report,
    checking.verify,
    choosing.split,
    choosing.find,
    choosing.overlap,
    exporting.export,
    exporting.copy,
):
    _app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(batchwright.__version__)
        raise typer.Exit


@_app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Raw files in, model-ready batches out."""


def _print_warning(message: object, *details: object, **more: object) -> None:
    print(f"Warning: {printable(with_flags(str(message)))}", file=sys.stderr)


def main() -> None:
    with warnings.catch_warnings():
        warnings.showwarning = _print_warning
        try:
            _app(prog_name="batchwright")
        except (batchwright.BatchwrightError, OSError) as error:
            print(f"Error: {printable(with_flags(str(error)))}", file=sys.stderr)
            sys.exit(1)
