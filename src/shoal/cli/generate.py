"""`shoal generate`"""

from typing import Annotated, Literal

import typer

from shoal.cli.common import Threads, finish, ranks_option, require_extra
from shoal.errors import ConfigError


def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    model: Annotated[str, typer.Option(help="A model or an adapter: a folder, or a Hub name.")],
    ranks: Annotated[int | None, ranks_option("one for each GPU, or 1")] = None,
    threads: Threads = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 128,
    temperature: Annotated[
        float, typer.Option(min=0, max=100, help="0 takes the likeliest token.")
    ] = 0,
    top_p: Annotated[
        float, typer.Option(min=0, max=1, help="Nucleus sampling's probability mass.")
    ] = 1,
    chat: Annotated[bool, typer.Option("--chat", help="The prompt is a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="A system prompt. It implies --chat.")] = None,
    precision: Annotated[
        Literal["fp32", "bf16", "fp16"], typer.Option(help="The weights' dtype.")
    ] = "fp32",
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="The seed for sampling.")] = 0,
) -> None:
    """Stream a language model's text, with each layer split across the ranks."""
    if top_p < 1 and not temperature:
        raise ConfigError("--top-p is for sampling, so give a --temperature above 0 too.")
    if temperature and not temperature >= 1e-4:
        raise ConfigError("--temperature must be 0, for the likeliest token, or at least 0.0001.")
    require_extra("train", ["transformers"])
    from shoal.recipes.generate import Prompt, launch_generation

    sampling = max_new_tokens, temperature, top_p, precision, seed
    request = Prompt(model, prompt, system, chat or system is not None, *sampling)
    finish(launch_generation(request, ranks, threads))
