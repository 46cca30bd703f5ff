"""`shoal checkpoint`"""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from shoal._utils.formatting import describe_bytes
from shoal.errors import CheckpointError

app = typer.Typer(
    no_args_is_help=True,
    help="Show, verify and export the checkpoints of Shoal, DeepSpeed and PyTorch.",
)

_FOLDER = "A folder of checkpoints, or one checkpoint."
Folder = Annotated[Path, typer.Argument(metavar="DIR", help=_FOLDER)]


def _step(default: str) -> Any:
    return typer.Option(min=0, help="The step of the checkpoint.", show_default=default)


@app.command(no_args_is_help=True)
def show(
    folder: Folder,
    step: Annotated[int | None, _step("the latest")] = None,
    tensors: Annotated[bool, typer.Option("--tensors", help="List the tensors too.")] = False,
) -> None:
    """Say what a checkpoint holds."""
    from shoal.checkpoint import inspection

    for line in inspection.show(folder, step, tensors):
        print(line)


@app.command(no_args_is_help=True)
def verify(folder: Folder, step: Annotated[int | None, _step("all")] = None) -> None:
    """Check every tensor against its checksums. Exits with 1 if any checkpoint is damaged."""
    from shoal.checkpoint import inspection, readers

    is_sound = True
    for path in readers.list_to_verify(folder, step):
        try:
            print(f"intact: {path}, {describe_bytes(inspection.verify(path, step))}")
        except CheckpointError as error:
            print(f"DAMAGED: {error}")
            is_sound = False
    raise typer.Exit(0 if is_sound else 1)


@app.command(no_args_is_help=True)
def export(
    source: Annotated[Path, typer.Argument(metavar="SRC", help=_FOLDER)],
    target: Annotated[Path, typer.Argument(metavar="DST", help="The folder to write.")],
    step: Annotated[int | None, _step("the latest")] = None,
    dtype: Annotated[
        Literal["fp32", "bf16", "fp16"] | None,
        typer.Option(help="The weights' dtype.", show_default="as saved"),
    ] = None,
    format: Annotated[
        Literal["safetensors", "dcp"],
        typer.Option(help="A Hugging Face folder, or torch.distributed.checkpoint with optimizer."),
    ] = "safetensors",
    partial: Annotated[
        bool, typer.Option("--partial", help="Export even if a part must be left out.")
    ] = False,
) -> None:
    """Write a checkpoint's model for other tools, in little memory."""
    from shoal.checkpoint.export import exporter

    exported = exporter.export(source, target, step, dtype, format == "dcp", partial)
    print(f"Exported step {exported} to {target}")
