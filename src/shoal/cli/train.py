"""`shoal train`"""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from shoal._utils.imports import import_quickly
from shoal.cli.common import (
    Address,
    Hosts,
    MinHosts,
    Restarts,
    Survive,
    Threads,
    finish,
    ranks_option,
    require_extra,
)

_LISTS = ("--data", "--eval-data", "--mix", "--columns", "--reward")
_PACKAGES = ["transformers", "datasets", "matplotlib", "yaml"]


class SpreadingLists(TyperCommand):
    """Reads `--data a b`, which a shell makes of `--data *.txt`, as `--data a --data b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        for argument in args:
            if len(spread) > 1 and spread[-2] in _LISTS and argument[:1] != "-":
                spread.append(spread[-2])
            spread += argument.split("=", 1) if argument.split("=")[0] in _LISTS else [argument]
        return super().parse_args(ctx, spread)


def _load_recipe(context: typer.Context, path: Path | None) -> Path | None:
    """Its values become the defaults, so the command line overrides them."""
    if not path:
        return None
    require_extra("train", ["yaml"])
    from shoal.recipes.train.recipe_file import read_recipe

    options = {each.opts[-1].removeprefix("--"): each for each in context.command.params}
    del options["recipe"]

    def find_fault(name: str, value: Any) -> str | None:
        try:
            options[name].process_value(context, value)
        except typer.BadParameter as error:
            return error.message
        return None

    values = read_recipe(path, {name: each.multiple for name, each in options.items()}, find_fault)
    context.default_map = {options[name].name: value for name, value in values.items()}
    return path


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("it must be a finite number.")
    return value


def _count(help: str, *names: str, least: int = 1, default: str | bool = True) -> Any:
    return typer.Option(*names, min=least, help=help, show_default=default)


def _amount(help: str, default: str | bool = True) -> Any:
    return typer.Option(min=0, callback=_finite, help=help, show_default=default)


def _flag(name: str, help: str) -> Any:
    """It has an opposite, with which the command line can override a recipe."""
    return typer.Option(f"{name}/--no-{name[2:]}", help=help, show_default=False)


def train(
    context: typer.Context,
    model: Annotated[str, typer.Option(help="A name on the Hugging Face Hub, or a folder.")],
    data: Annotated[
        list[str] | None,
        typer.Option(
            help="Files, folders, patterns, or Hub datasets as NAME[:CONFIG]:SPLIT.",
            show_default="Python's help topics",
        ),
    ] = None,
    recipe: Annotated[
        Path | None,
        typer.Option(help="A YAML file of options.", callback=_load_recipe, is_eager=True),
    ] = None,
    preview: Annotated[
        bool, _flag("--preview", "Show samples, and the time and memory. Train nothing.")
    ] = False,
    objective: Annotated[
        Literal["sft", "dpo", "grpo", "distill"] | None,
        typer.Option(help="What to train by.", show_default="as the data and options imply"),
    ] = None,
    layout: Annotated[
        str | None, typer.Option(help="The layout to take, if the columns fit several.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=COLUMN", help="Maps columns, as in instruction=question."),
    ] = None,
    text_field: Annotated[str | None, typer.Option(help="Short for --columns text=COLUMN.")] = None,
    mix: Annotated[
        list[float] | None, typer.Option(help="The share of samples from each of --data.")
    ] = None,
    skip_bad_rows: Annotated[
        bool, _flag("--skip-bad-rows", "Count and leave out rows that would be refused.")
    ] = False,
    cache: Annotated[
        Path | None,
        typer.Option(
            envvar="SHOAL_CACHE",
            help="The folder for tokenised data.",
            show_default="~/.cache/shoal",
        ),
    ] = None,
    from_scratch: Annotated[
        bool, _flag("--from-scratch", "Pretrain: take only the config of --model.")
    ] = False,
    tokenizer: Annotated[
        str | None, typer.Option(help="Where the tokenizer is.", show_default="at --model")
    ] = None,
    beta: Annotated[
        float | None, _amount("DPO and GRPO: the pull to the initial model.", "0.1, or 0 in GRPO")
    ] = None,
    reward: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE.py[:NAME]", help="GRPO: reward functions, which are summed."),
    ] = None,
    teacher: Annotated[
        str | None,
        typer.Option(help="Distill from this model.", show_default="itself, told the answer"),
    ] = None,
    divergence: Annotated[
        Literal["reverse-kl", "forward-kl", "jsd"] | None,
        typer.Option(help="What distillation minimises.", show_default="reverse-kl"),
    ] = None,
    group_size: Annotated[
        int | None, _count("Completions of each prompt.", default="8 in GRPO, 1 in distillation")
    ] = None,
    max_new_tokens: Annotated[
        int | None, _count("The most tokens in a completion.", default="256")
    ] = None,
    temperature: Annotated[float | None, _amount("For sampling completions.", "1")] = None,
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
    survive: Survive = False,
    restarts: Restarts = None,
    min_hosts: MinHosts = None,
    stage: Annotated[
        int | None, typer.Option(min=0, max=3, help="The ZeRO stage.", show_default="planned")
    ] = None,
    offload: Annotated[
        Literal["none", "optimizer", "activations", "weights", "all", "disk", "all-disk"] | None,
        typer.Option(help="What to keep off the device.", show_default="only if it must"),
    ] = None,
    replicas: Annotated[int, _count("Copies of the weights, such as one for each host.")] = 1,
    tensor_parallel: Annotated[int, _count("Ranks that split each layer.")] = 1,
    sequence_parallel: Annotated[int, _count("Ranks that split each sequence.")] = 1,
    expert_parallel: Annotated[int, _count("Ranks that split each block's experts.")] = 1,
    pipeline_parallel: Annotated[int, _count("Ranks that each run some of the blocks.")] = 1,
    pipeline_schedule: Annotated[
        Literal["1f1b", "interleaved", "zero_bubble"] | None,
        typer.Option(help="The order of a pipeline's passes.", show_default="the planner's"),
    ] = None,
    steps: Annotated[int | None, _count("Optimizer steps, in place of --epochs.")] = None,
    epochs: Annotated[int | None, _count("Passes over the data.", default="1")] = None,
    batch_size: Annotated[int, _count("Samples per step, over all ranks.")] = 8,
    micro_batch_size: Annotated[
        int | None, _count("Samples per forward pass.", default="1, or several that are short")
    ] = None,
    pack: Annotated[bool, typer.Option(help="Join a pass's samples, in place of padding.")] = True,
    seq_len: Annotated[
        int | None,
        _count("The most tokens in a sample.", least=2, default="256 of text, whole conversations"),
    ] = None,
    truncate: Annotated[bool, _flag("--truncate", "Cut conversations that are too long.")] = False,
    lr: Annotated[float | None, _amount("Peak learning rate.", "by the objective")] = None,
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
    quantize: Annotated[
        Literal["int8", "nf4"] | None, typer.Option(help="With LoRA, quantise the frozen weights.")
    ] = None,
    optimizer_state: Annotated[
        Literal["fp32", "bf16", "8bit"], typer.Option(help="How AdamW stores its state.")
    ] = "fp32",
    sequence_chunk: Annotated[
        int | None, _count("For long samples, the tokens that a block takes at a time.")
    ] = None,
    activation_checkpointing: Annotated[
        bool, _flag("--activation-checkpointing", "Recompute to save memory.")
    ] = False,
    eval_samples: Annotated[
        int | None,
        _count("Samples set aside for evaluation.", least=0, default="1 in 20, at most 64"),
    ] = None,
    eval_data: Annotated[
        list[str] | None, typer.Option(help="Data to evaluate on, in place of --eval-samples.")
    ] = None,
    eval_every: Annotated[
        int | None, _count("Steps between evaluations.", default="a quarter of the run")
    ] = None,
    keep_best: Annotated[
        bool, _flag("--keep-best", "Save the evaluated step with the lowest held-out loss.")
    ] = False,
    save_every: Annotated[
        int | None,
        _count("Steps between checkpoints. 0: only when stopped.", least=0, default="10 minutes"),
    ] = None,
    tensorboard: Annotated[bool, _flag("--tensorboard", "Also log to OUTPUT/tensorboard.")] = False,
    profile: Annotated[
        bool, _flag("--profile", "Profile the third step, in OUTPUT/profile.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seeds order and dropout.")] = 0,
    timeout: Annotated[float, _amount("Seconds that a rank waits for another.")] = 600,
) -> None:
    """Train a causal language model: supervised, on preferences, by rewards or by distillation."""
    require_extra("train", [*_PACKAGES, *(["peft"] if lora_rank else [])])
    require_extra("train", ["bitsandbytes"] if quantize == "nf4" else [])
    require_extra("tensorboard", ["tensorboard"] if tensorboard else [])
    from shoal.recipes.train.options import Options

    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = {name: each.name for name, each in sources.items() if each and each.name != "DEFAULT"}
    options = Options(context.params, given)

    import_quickly("shoal.recipes.train.finetune")
    from shoal.compat.deepspeed.config.settings import Settings
    from shoal.launch.rendezvous import Rendezvous
    from shoal.recipes.train import finetune
    from shoal.recipes.train.deepspeed_config import ConfigResolver

    job = finetune.Job(ranks, threads, Rendezvous(hosts, address, restarts, min_hosts, survive))
    resolver = ConfigResolver(Settings(config), options.typed) if config else None
    if preview:
        finetune.preview(options.recipe, resolver, options.request, job)
    else:
        finish(finetune.finetune(options.recipe, resolver, options.request, job, options.format))
