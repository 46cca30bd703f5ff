"""The `shoal` command. Each subcommand imports torch only once its options are known good."""

import sys
from typing import Annotated

import typer

import shoal
from shoal._utils.logs import log_to_stderr
from shoal.cli import checkpoint, config, doctor, generate, run, selftest, train

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"max_content_width": 100},
    rich_markup_mode=None,  # Its tables cut long names short.
)
app.command(context_settings={"allow_interspersed_args": False}, no_args_is_help=True)(run.run)
app.command(cls=train.SpreadingFiles, no_args_is_help=True)(train.train)
app.command(no_args_is_help=True)(config.config)
app.command(no_args_is_help=True)(generate.generate)
app.command()(doctor.doctor)
app.command()(selftest.selftest)
app.add_typer(checkpoint.app, name="checkpoint")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"shoal {shoal.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train one PyTorch model on many processes."""


def main() -> None:
    log_to_stderr()
    try:
        app(prog_name="shoal")
    except shoal.ShoalError as error:
        sys.exit(f"shoal: {error}")
