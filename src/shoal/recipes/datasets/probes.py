"""Tries on a few tokens how a model takes packed rows, padding and labels. No model declares it."""

import itertools
from typing import Any

import torch
from torch import Tensor

from shoal._utils.tensors import training_mode
from shoal.data.batches import to_device


def keeps_packed_sequences_apart(model: Any, device: torch.device) -> bool:
    """Recurrent layers, convolutions and some masks do not, and some positions begin above 0."""
    one, other, last = _choose_tokens(model)

    def after(*parts: list[int], is_packed: bool) -> Tensor:
        return _logits(model, device, [*parts, last], is_packed)[-len(last) :]

    packed, joined = after(one, other, is_packed=True), after(one, other, is_packed=False)
    # Swapping changes no shape, even of an expert's input, so not one bit may change.
    if not packed.equal(after(other, one, is_packed=True)):
        return False
    # Attention would not see that swap. The rest must be far below its effect without packing.
    changed = after(one, one, is_packed=True), after(one, one, is_packed=False)
    alone = after(is_packed=False)
    return all(
        (packed - first).norm() < (joined - second).norm() / 8
        for first, second in (changed, (alone, alone))
    )


def ignores_padding(model: Any, device: torch.device) -> bool:
    """On the right, where a causal model never looks."""
    *_, tokens = _choose_tokens(model)
    alone = _logits(model, device, [tokens], is_packed=False)
    padded = _logits(model, device, [tokens, [0] * 5], is_packed=False)[: len(tokens)]
    tolerance = 1e-4 if next(model.parameters()).dtype == torch.float32 else 0.05
    return bool((padded - alone).norm() <= tolerance * alone.norm())


def shifts_labels(model: Any, device: torch.device) -> bool:
    """A few, such as BART's decoder, do not, and would learn to repeat each token."""
    one, other, tokens = _choose_tokens(model)

    def loss(first_label: list[int]) -> Any:
        inputs = {
            "input_ids": torch.tensor([tokens]),
            "labels": torch.tensor([first_label + tokens[1:]]),
        }
        return _call(model, device, inputs).loss

    return bool(loss(one) == loss(other))


def _choose_tokens(model: Any) -> tuple[list[int], list[int], list[int]]:
    size = model.config.get_text_config().vocab_size
    return [size // 3], [size // 2], [size // 5, size // 7, size // 4]


def _logits(model: Any, device: torch.device, parts: list[list[int]], is_packed: bool) -> Tensor:
    inputs = {"input_ids": torch.tensor([list(itertools.chain(*parts))])}
    if is_packed:
        inputs["position_ids"] = torch.cat([torch.arange(len(part)) for part in parts])[None]
    logits: Tensor = _call(model, device, inputs).logits
    return logits[0].float()


def _call(model: Any, device: torch.device, inputs: dict[str, Tensor]) -> Any:
    with torch.no_grad(), training_mode(model, training=False):
        return model(**to_device(inputs, device), use_cache=False)
