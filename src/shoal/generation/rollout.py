"""Runs a Hugging Face model's `generate`, with one prefill for all samples of a prompt."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.tensors import training_mode
from shoal._validation import require_integer
from shoal.data.seeds import derive_seed
from shoal.errors import ShoalError
from shoal.generation.shared_prefill import sharing_prefill
from shoal.generation.static_decoding import decoding_statically
from shoal.hf.models import pretrained_parts
from shoal.system import devices


class Timings:
    """Adds milliseconds to the caller's dict, if there is one."""

    def __init__(self, record: dict[str, float] | None, device: torch.device) -> None:
        self._record, self._device = record, device
        if record is not None:
            record.update(dict.fromkeys(["gather", "prefill", "decode", "total"], 0.0))

    @contextmanager
    def of(self, phase: str, within: str | None = None) -> Iterator[None]:
        """Adds the block's time to `phase`, and subtracts it from the enclosing phase `within`."""
        started = time.perf_counter()
        yield
        if self._record is not None:
            devices.synchronize_all_streams(self._device)
            self._record[phase] += (spent := 1000 * (time.perf_counter() - started))
            if within:
                self._record[within] -= spent


class Seeds:
    """Sampling seeds that depend only on the step, the replica and the calls so far in the step."""

    def __init__(self, seed: int, replica: int) -> None:
        self._seed, self._replica, self._step, self._calls = seed, replica, 0, 0

    def next(self, step: int) -> int:
        self._step, self._calls = step, self._calls + 1 if step == self._step else 1
        return derive_seed(self._seed, "rollout", step, self._calls, self._replica)


def check_request(
    model: nn.Module, prompts: object, samples: int, options: Mapping[str, Any], replica_size: int
) -> None:
    require_integer("samples", samples, least=1)
    if replica_size > 1 and _option(model, options, "max_time") is not None:
        raise ShoalError(
            "With max_time, each model-parallel rank would stop by its own clock. Use "
            "max_new_tokens."
        )
    if not callable(getattr(model, "generate", None)):
        raise ShoalError(f"{type(model).__name__} has no generate() method for the engine to call.")
    if not isinstance(prompts, Tensor) or prompts.ndim != 2 or prompts.is_floating_point():
        raise ShoalError("input_ids must be a tensor of token ids, with a row for each prompt.")


def generate(
    model: Any,
    prompts: Tensor,
    mask: Tensor | None,
    samples: int,
    timings: Timings,
    options: dict[str, Any],
    is_pipelined: bool,
) -> Any:
    if not len(prompts):
        return prompts
    mask = _infer_mask(model, prompts, options) if mask is None else mask.to(prompts.device)
    inputs = {"input_ids": prompts, "attention_mask": mask, "use_cache": True} | options
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            inputs[name] = value = value.to(prompts.device)
        if isinstance(value, Tensor) and value.ndim > 1 and len(value) == len(prompts):
            inputs[name] = value.repeat_interleave(samples, 0)
    with torch.no_grad(), training_mode(model, training=False), ExitStack() as stack:
        decoder = _find_decoder(model, options)
        # Transformers compiles the model by itself for a static cache.
        is_static = _option(model, options, "cache_implementation") == "static"
        if decoder and not is_static and not is_pipelined:  # A replay would send no messages.
            new_tokens = _option(model, options, "max_new_tokens")
            stack.enter_context(decoding_statically(decoder, new_tokens))
        if decoder and samples > 1:
            timed = partial(timings.of, "prefill", within="decode")
            stack.enter_context(sharing_prefill(decoder, len(prompts) * samples, samples, timed))
        with timings.of("decode"):
            return model.generate(**inputs)


def _find_decoder(model: nn.Module, options: Mapping[str, Any]) -> nn.Module | None:
    """The Transformers model that `generate` calls, or None if the user passed a cache."""
    parts = [part for _, part in pretrained_parts(model)]
    has_cache = any(options.get(name) is not None for name in ("cache", "past_key_values"))
    return parts[0] if len(parts) == 1 and not has_cache else None


def _infer_mask(model: Any, prompts: Tensor, options: dict[str, Any]) -> Tensor:
    """Masks the padding token unless it is also an EOS token, as Transformers' `generate` does."""
    pad, eos = (_option(model, options, name) for name in ("pad_token_id", "eos_token_id"))
    if pad is None or (eos is not None and pad in torch.as_tensor(eos)):
        return torch.ones_like(prompts)
    return prompts.ne(int(pad)).long()


def _option(model: Any, options: Mapping[str, Any], name: str) -> Any:
    sources = (options.get("generation_config"), getattr(model, "generation_config", None))
    values = (getattr(source, name, None) for source in sources)
    return options.get(name, next((value for value in values if value is not None), None))
