"""Runs a Hugging Face model's `generate`, with each prompt read once for all of its samples."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal.config import require_integer
from shoal.data.seeds import derive_seed
from shoal.errors import ShoalError
from shoal.sharding.tensors import in_mode

# With these, `generate` lays out the batch or the cache in its own way.
_OWN_CACHE = ("num_beams", "num_return_sequences", "cache_implementation", "assistant_model")


class Timings:
    """Adds milliseconds to the caller's dict, if there is one."""

    def __init__(self, record: dict[str, float] | None, device: torch.device) -> None:
        self._record, self._device = record, device
        if record is not None:
            record.update(dict.fromkeys(["gather", "prefill", "decode", "total"], 0.0))

    @contextmanager
    def of(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if self._record is not None:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            self._record[phase] += 1000 * (time.perf_counter() - started)


class Seeds:
    """They depend only on the step, the replica and the count of calls in that step."""

    def __init__(self, seed: int, replica: int) -> None:
        self._seed, self._replica, self._step, self._calls = seed, replica, 0, 0

    def next(self, step: int) -> int:
        self._step, self._calls = step, self._calls + 1 if step == self._step else 1
        return derive_seed(self._seed, "rollout", step, self._calls, self._replica)


def check_request(
    model: nn.Module, prompts: object, samples: int, options: Mapping[str, Any], partners: int
) -> None:
    require_integer("samples", samples, least=1)
    if partners > 1 and _option(model, options, "max_time") is not None:
        raise ShoalError(
            "With max_time, the ranks of a split model would each stop by their own clock. Give "
            "max_new_tokens."
        )
    if not callable(getattr(model, "generate", None)):
        raise ShoalError(
            f"generate() needs a model that has one, and {type(model).__name__} has not."
        )
    if not isinstance(prompts, Tensor) or prompts.ndim != 2 or prompts.is_floating_point():
        raise ShoalError("input_ids must be a tensor of token numbers, with a row for each prompt.")


def roll_out(
    model: Any,
    prompts: Tensor,
    mask: Tensor | None,
    samples: int,
    timings: Timings,
    options: dict[str, Any],
) -> Any:
    if not len(prompts):
        return prompts
    mask = _infer_mask(model, prompts, options) if mask is None else mask.to(prompts.device)
    with torch.no_grad(), in_mode(model, training=False):
        if samples > 1 and prompts.shape[1] > 1 and _takes_cache(model, options):
            with timings.of("prefill"):
                options = options | _prefill(model, prompts[:, :-1], mask[:, :-1], samples)
        prompts, mask = (each.repeat_interleave(samples, 0) for each in (prompts, mask))
        with timings.of("decode"):
            return model.generate(
                input_ids=prompts, attention_mask=mask, **{"use_cache": True} | options
            )


def _takes_cache(model: Any, options: dict[str, Any]) -> bool:
    has_own = any(_option(model, options, name) not in (None, 1) for name in _OWN_CACHE)
    is_stateful = getattr(model, "_is_stateful", False) or model.config.is_encoder_decoder
    return not has_own and not is_stateful and options.get("use_cache", True)


def _prefill(model: Any, tokens: Tensor, mask: Tensor, samples: int) -> dict[str, Any]:
    positions = (mask.long().cumsum(1) - 1).clamp(min=0)
    output = model(
        input_ids=tokens,
        attention_mask=mask,
        position_ids=positions,
        use_cache=True,
        logits_to_keep=1,
    )
    name = "cache" if "cache" in output else "past_key_values"  # Transformers has renamed it.
    output[name].batch_repeat_interleave(samples)
    return {name: output[name]}


def _infer_mask(model: Any, prompts: Tensor, options: dict[str, Any]) -> Tensor:
    """As the model's own `generate` would: it hides the padding, unless that is also an ending."""
    pad, ends = (_option(model, options, name) for name in ("pad_token_id", "eos_token_id"))
    if pad is None or (ends is not None and pad in torch.as_tensor(ends)):
        return torch.ones_like(prompts)
    return prompts.ne(int(pad)).long()


def _option(model: Any, options: Mapping[str, Any], name: str) -> Any:
    sources = (options.get("generation_config"), getattr(model, "generation_config", None))
    values = (getattr(source, name, None) for source in sources)
    return options.get(name, next((value for value in values if value is not None), None))
