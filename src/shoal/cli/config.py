"""`shoal config`"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from shoal.cli.common import require_extra


def config(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A DeepSpeed config.")],
    ranks: Annotated[
        int | None,
        typer.Option("-n", "--ranks", min=1, help="Over all hosts.", show_default="the fewest"),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="A name on the Hugging Face Hub, or a folder, to see its memory needs."),
    ] = None,
    device: Annotated[
        Literal["cpu", "cuda", "xpu", "mps"] | None,
        typer.Option(help="Where it is to run.", show_default="as on this host"),
    ] = None,
) -> None:
    """Show what a DeepSpeed config will do, key by key. Exits with 1 if it cannot run."""
    from shoal.compat.deepspeed.config.settings import Settings

    settings = Settings(file)
    require_extra("train", ["transformers"] if model else [])
    from shoal.diagnostics.config_report import explain

    for line in explain(settings, ranks, model, device):
        print(line.encode(errors="backslashreplace").decode())
