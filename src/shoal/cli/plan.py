"""`shoal plan`"""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from shoal._utils.imports import import_quickly
from shoal.cli.common import require_extra

_MOST = 1 << 24


def _count(help: str, default: str | bool = "the best") -> Any:
    return typer.Option(min=1, max=_MOST, help=help, show_default=default)


def plan(
    model: Annotated[
        str, typer.Option(help="A name on the Hugging Face Hub, a folder, or a config.json.")
    ],
    ranks: Annotated[
        int | None,
        typer.Option(
            "-n",
            "--ranks",
            min=1,
            max=1 << 17,
            help="Over all hosts.",
            show_default="its GPUs, or 1",
        ),
    ] = None,
    cluster: Annotated[
        Path | None,
        typer.Option(help="A TOML file that describes the hosts.", show_default="this host"),
    ] = None,
    batch_size: Annotated[
        int | None, _count("Samples per step, over all ranks.", "8, or one for each rank")
    ] = None,
    seq_len: Annotated[int | None, _count("Tokens in a sample.", "256, or 2048 on GPUs")] = None,
    precision: Annotated[
        Literal["fp32", "bf16", "fp16"] | None,
        typer.Option(help="That of the weights.", show_default="fp32, or bf16 on GPUs"),
    ] = None,
    lora_rank: Annotated[
        int | None, _count("Train LoRA adapters of this rank only.", False)
    ] = None,
    tensor_parallel: Annotated[int | None, _count("Ranks that split each layer.")] = None,
    sequence_parallel: Annotated[int | None, _count("Ranks that split each sequence.")] = None,
    expert_parallel: Annotated[int | None, _count("Ranks that split each block's experts.")] = None,
    pipeline_parallel: Annotated[int | None, _count("Ranks that each run some blocks.")] = None,
    replicas: Annotated[int | None, _count("Copies of the weights.")] = None,
    micro_batch_size: Annotated[int | None, _count("Samples per forward pass.")] = None,
    top: Annotated[int, _count("How many layouts to show.", True)] = 10,
) -> None:
    """Rank the layouts in which a model fits, with their memory and time, and show the Config."""
    require_extra("train", ["transformers", *(["peft"] if lora_rank else [])])
    chosen = {
        "tensor_parallel": tensor_parallel,
        "sequence_parallel": sequence_parallel,
        "expert_parallel": expert_parallel,
        "pipeline_parallel": pipeline_parallel,
        "replicas": replicas,
        "micro_batch_size": micro_batch_size,
    }
    import_quickly("shoal.diagnostics.planner.report")
    from shoal.diagnostics.planner.report import explain

    for line in explain(
        model,
        ranks,
        cluster,
        batch_size=batch_size,
        length=seq_len,
        precision=precision,
        lora_rank=lora_rank,
        fixed={name: value for name, value in chosen.items() if value},
        rows=top,
    ):
        print(line)
