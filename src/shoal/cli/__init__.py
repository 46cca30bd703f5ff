"""The `shoal` command, with one module per subcommand. May import every other folder.

A subcommand imports torch only after checking its options, so that help and errors are quick.
"""

import io
import sys
from typing import Annotated

import typer

import shoal
from shoal._utils.logs import log_to_stderr
from shoal.cli import checkpoint, config, doctor, generate, plan, run, selftest, train

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"max_content_width": 100},
    rich_markup_mode=None,  # Rich's tables truncate long option names.
)
app.command(context_settings={"allow_interspersed_args": False}, no_args_is_help=True)(run.run)
app.command(cls=train.SpreadingLists, no_args_is_help=True)(train.train)
app.command(no_args_is_help=True)(plan.plan)
app.command(no_args_is_help=True)(config.config)
app.command(no_args_is_help=True)(generate.generate)
app.command()(doctor.doctor)
app.command()(selftest.selftest)
app.add_typer(checkpoint.app, name="checkpoint")


def _show_version(requested: bool) -> None:
    if requested:
        print(f"shoal {shoal.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train a PyTorch model on many processes, on one node or several."""


def main() -> None:
    log_to_stderr()
    if isinstance(
        sys.stdout, io.TextIOWrapper
    ):  # A locale may lack the characters of people's data.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="shoal")
    except shoal.ShoalError as error:
        sys.exit(f"shoal: {error}")
