"""`shoal generate`: the launcher's checks, and as a module, one of its ranks."""

import json
import os
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer

from shoal._utils.logs import log_to_stderr
from shoal._utils.text import decode_text
from shoal.config import Config
from shoal.engine import Engine
from shoal.errors import ConfigError
from shoal.hf import pretrained
from shoal.launch.launcher import launch, ranks_for_gpus
from shoal.launch.outcome import Outcome
from shoal.launch.rendezvous import Rendezvous
from shoal.recipes.datasets.chat_template import ChatTemplate
from shoal.recipes.datasets.documents import Conversation
from shoal.recipes.datasets.replies import render_prompt
from shoal.sharding.params.precision import DTYPES


@dataclass(frozen=True)
class Prompt:
    model: str
    text: str
    system: str | None
    is_chat: bool
    length: int
    temperature: float
    top_p: float
    precision: str
    seed: int
    weights: str | None = None  # The folder from which each rank can read its own slice.
    adapter: str | None = None  # If there is one, `model` is the model that it adapts.


def launch_generation(prompt: Prompt, ranks: int | None, threads: int | None) -> Outcome:
    if base := pretrained.find_base_model(prompt.model):
        prompt = replace(prompt, model=base, adapter=prompt.model)
    pretrained.check_model(
        prompt.model, "The adapter's base_model_name_or_path" if base else "--model"
    )
    tokenizer = _load_tokenizer(prompt)
    meta_model = pretrained.causal_model(prompt.model, DTYPES[prompt.precision], with_weights=False)
    count = _encode(prompt, tokenizer).shape[1]
    most = getattr(meta_model.config, "max_position_embeddings", None)
    if most and count + prompt.length > most:
        raise ConfigError(
            f"{prompt.model} takes {most} tokens at most, and the prompt has {count}. Shorten it, "
            "or lower --max-new-tokens."
        )
    weights = pretrained.fetch_weights(prompt.model)
    if pretrained.supports_sharded_load(weights, meta_model) and not prompt.adapter:
        prompt = replace(prompt, weights=str(weights))
    rendezvous = Rendezvous(1, None)
    with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
        (path := Path(folder, "prompt.json")).write_text(json.dumps(asdict(prompt)))
        ranks = ranks or ranks_for_gpus(rendezvous) or 1
        return launch(__name__, [str(path)], ranks, rendezvous, is_module=True, threads=threads)


def _load_tokenizer(prompt: Prompt) -> Any:
    """An adapter may have been trained with another chat template than its model has."""
    has_own = prompt.adapter and pretrained.has_file(prompt.adapter, "tokenizer_config.json")
    return pretrained.load_tokenizer(prompt.adapter if prompt.adapter and has_own else prompt.model)


def _encode(prompt: Prompt, tokenizer: Any) -> torch.Tensor:
    text = decode_text(os.fsencode(prompt.text), "the prompt")
    if prompt.is_chat and not tokenizer.chat_template:
        raise ConfigError(f"{prompt.model} has no chat template. Leave out --chat and --system.")
    if prompt.is_chat:
        messages = [{"role": "user", "content": text}]
        if prompt.system is not None:
            system = decode_text(os.fsencode(prompt.system), "--system")
            messages.insert(0, {"role": "system", "content": system})
        try:
            text = render_prompt(Conversation(messages), ChatTemplate(tokenizer, len(messages) > 1))
        except ConfigError as error:
            raise ConfigError(f"{prompt.model}: {error}") from None
    if not (tokens := tokenizer(text, add_special_tokens=not prompt.is_chat)["input_ids"]):
        raise ConfigError("The prompt is empty. Give some text to continue.")
    return torch.tensor([tokens])


def _run_rank(prompt: Prompt) -> None:
    log_to_stderr()
    is_rank_0, ranks = os.environ["RANK"] == "0", int(os.environ["WORLD_SIZE"])
    tokenizer = _load_tokenizer(prompt)
    with_weights = is_rank_0 and not prompt.weights
    model = pretrained.causal_model(prompt.model, DTYPES[prompt.precision], with_weights)
    if prompt.adapter and with_weights:
        model = pretrained.merge_adapter(model, prompt.adapter).requires_grad_()
    if prompt.adapter and pretrained.has_file(prompt.adapter, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(prompt.adapter)
    config = Config(tensor_parallel=ranks, seed=prompt.seed)
    engine = Engine(model, None, config, init=prompt.weights)
    ends = model.generation_config.eos_token_id
    ends = tokenizer.eos_token_id if ends is None else ends
    # The model's own penalties and the like would otherwise apply silently.
    model.generation_config = GenerationConfig(
        eos_token_id=ends, pad_token_id=tokenizer.eos_token_id
    )
    sampling = {"temperature": prompt.temperature, "top_p": prompt.top_p, "top_k": 0}
    options: dict[str, Any] = {"do_sample": True, **sampling} if prompt.temperature else {}
    if is_rank_0:
        options["streamer"] = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    engine.generate(_encode(prompt, tokenizer), max_new_tokens=prompt.length, **options)


if __name__ == "__main__":
    _run_rank(Prompt(**json.loads(Path(sys.argv[1]).read_text())))
