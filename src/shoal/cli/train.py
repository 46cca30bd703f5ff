"""`shoal train`"""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from shoal.cli.common import (
    Address,
    Hosts,
    MinHosts,
    Restarts,
    Threads,
    finish,
    ranks_option,
    require_extra,
)
from shoal.errors import ConfigError
from shoal.recipes.datasets.text_files import python_documentation, read_documents
from shoal.recipes.train.recipe import Recipe


class SpreadingFiles(TyperCommand):
    """Reads `--data a b`, which a shell makes of `--data *.txt`, as `--data a --data b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = ("--data", "--eval-data")
        spread: list[str] = []
        for argument in args:
            if len(spread) > 1 and spread[-2] in options and argument[:1] != "-":
                spread.append(spread[-2])
            spread += argument.split("=", 1) if argument.split("=")[0] in options else [argument]
        return super().parse_args(ctx, spread)


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("it must be a finite number.")
    return value


def _count(help: str, *names: str, least: int = 1, default: str | bool = True) -> Any:
    return typer.Option(*names, min=least, help=help, show_default=default)


def _amount(help: str, default: str | bool = True) -> Any:
    return typer.Option(min=0, callback=_finite, help=help, show_default=default)


def train(
    context: typer.Context,
    model: Annotated[str, typer.Option(help="A name on the Hugging Face Hub, or a folder.")],
    data: Annotated[
        list[Path] | None,
        typer.Option(help="Text, JSON Lines or JSON files.", show_default="Python's help topics"),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="The folder for the result.", show_default="runs/MODEL")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help='A DeepSpeed config. The options fill in its "auto" values.')
    ] = None,
    ranks: Annotated[int | None, ranks_option("one for each GPU, or to suit the cores")] = None,
    threads: Threads = None,
    hosts: Hosts = None,
    address: Address = None,
    restarts: Restarts = 0,
    min_hosts: MinHosts = None,
    replicas: Annotated[int, _count("Copies of the weights, such as one for each host.")] = 1,
    tensor_parallel: Annotated[int, _count("Ranks that split each layer.")] = 1,
    sequence_parallel: Annotated[int, _count("Ranks that split each sequence.")] = 1,
    expert_parallel: Annotated[int, _count("Ranks that split each block's experts.")] = 1,
    steps: Annotated[int | None, _count("Optimizer steps, in place of --epochs.")] = None,
    epochs: Annotated[int | None, _count("Passes over the data.", default="1")] = None,
    batch_size: Annotated[int, _count("Samples per step, over all ranks.")] = 8,
    micro_batch_size: Annotated[int, _count("Samples per forward pass.")] = 1,
    seq_len: Annotated[
        int | None,
        _count("The most tokens in a sample.", least=2, default="256 of text, whole conversations"),
    ] = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut conversations that are too long.")
    ] = False,
    lr: Annotated[float | None, _amount("Peak learning rate.", "5e-5, or 3e-4 with LoRA")] = None,
    schedule: Annotated[
        Literal["cosine", "linear", "constant"], typer.Option(help="The decay after warm-up.")
    ] = "cosine",
    warmup_steps: Annotated[
        int | None, _count("Learning rate warm-up steps.", least=0, default="a tenth")
    ] = None,
    weight_decay: Annotated[float, _amount("AdamW's, on matrices only.")] = 0.01,
    clip_norm: Annotated[float, _amount("The largest gradient norm. 0 turns clipping off.")] = 1.0,
    precision: Annotated[
        Literal["fp32", "bf16", "fp16"],
        typer.Option(help="bf16 and fp16 keep fp32 master weights, and write a 16-bit model."),
    ] = "fp32",
    lora_rank: Annotated[int | None, _count("Train LoRA adapters of this rank only.")] = None,
    activation_checkpointing: Annotated[
        bool, typer.Option("--activation-checkpointing", help="Recompute to save memory.")
    ] = False,
    text_field: Annotated[str, typer.Option(help="The JSON field with the text.")] = "text",
    eval_samples: Annotated[
        int | None,
        _count("Samples set aside for evaluation.", least=0, default="1 in 20, at most 64"),
    ] = None,
    eval_data: Annotated[
        list[Path] | None, typer.Option(help="Files to evaluate on, in place of --eval-samples.")
    ] = None,
    eval_every: Annotated[
        int | None, _count("Steps between evaluations.", default="a quarter of the run")
    ] = None,
    save_every: Annotated[
        int | None,
        _count("Steps between checkpoints. 0: only when stopped.", least=0, default="10 minutes"),
    ] = None,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also log to OUTPUT/tensorboard.")
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Profile the third step, in OUTPUT/profile.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seeds order and dropout.")] = 0,
    timeout: Annotated[float, _amount("Seconds that a rank waits for another.")] = 600,
) -> None:
    """Fine-tune a causal language model on text or conversations."""
    if steps and epochs:
        raise ConfigError("Give --steps or --epochs, not both.")
    if eval_data and eval_samples is not None:
        raise ConfigError("Give --eval-data or --eval-samples, not both.")
    if text_field != "text" and not (data or eval_data):
        raise ConfigError("--text-field names a field of --data, and none was given.")
    require_extra("train", ["transformers", *(["peft"] if lora_rank else [])])
    require_extra("tensorboard", ["tensorboard"] if tensorboard else [])
    recipe = Recipe(
        model=model,
        output=str(output or Path("runs") / Path(model).resolve().name),
        steps=steps,
        epochs=epochs or 1,
        batch_size=batch_size,
        micro_batch_size=micro_batch_size,
        sequence_length=seq_len,
        truncate=truncate,
        learning_rate=(3e-4 if lora_rank else 5e-5) if lr is None else lr,
        schedule=schedule,
        warmup_steps=warmup_steps,
        weight_decay=weight_decay,
        clip_norm=clip_norm or None,
        precision=precision,
        lora_rank=lora_rank,
        activation_checkpointing=activation_checkpointing,
        eval_every=eval_every,
        save_every=save_every,
        tensorboard=tensorboard,
        profile=profile,
        seed=seed,
        timeout=timeout,
        replicas=replicas,
        tensor_parallel=tensor_parallel,
        sequence_parallel=sequence_parallel,
        expert_parallel=expert_parallel,
    )
    documents, evaluation = (
        [document for path in paths or [] for document in read_documents(path, text_field)]
        for paths in (data, eval_data)
    )
    from shoal.compat.deepspeed.config.settings import Settings
    from shoal.launch.rendezvous import Rendezvous
    from shoal.recipes.train.deepspeed_config import ConfigResolver
    from shoal.recipes.train.finetune import finetune

    documents = documents or python_documentation()
    held_out = evaluation or eval_samples
    rendezvous = Rendezvous(hosts, address, restarts, min_hosts)
    resolver = ConfigResolver(Settings(config), _typed_options(context)) if config else None
    finish(finetune(recipe, resolver, documents, held_out, ranks, threads, rendezvous, typer.echo))


def _typed_options(context: typer.Context) -> set[str]:
    sources = {name: context.get_parameter_source(name) for name in context.params}
    typed = (name for name, source in sources.items() if source and source.name != "DEFAULT")
    return {f"--{name.replace('_', '-')}" for name in typed}
