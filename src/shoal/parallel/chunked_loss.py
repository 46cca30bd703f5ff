"""A causal language model's loss under sequence parallelism, a chunk of tokens at a time."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.utils.checkpoint import checkpoint

from shoal.comm.mesh import Axis
from shoal.hf.models import IGNORED_LABEL
from shoal.kernels.cross_entropy import labelled_loss
from shoal.parallel import collectives
from shoal.parallel.model_patch import ModelPatch

CHUNK = 1 << 24  # The most logits that a rank holds at once.


def add_chunked_loss(patch: ModelPatch, model: Any, axis: Axis) -> None:
    """Other kinds of model keep their own loss, which every rank computes in full."""
    if not type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        return
    base_output: list[Any] = []

    def run_base(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        base_output[:] = [output] * len(base_output)
        return output

    def run_model(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("labels") is None:
            return forward(*args, **kwargs)
        if not _has_plain_loss(model, forward):
            warnings.warn(
                f"{type(model).__name__} has a loss of its own, which cannot be computed in "
                "chunks. So every rank of a sequence holds all of its logits.",
                stacklevel=1,
            )
            return forward(*args, **kwargs)
        labels, base_output[:] = kwargs.pop("labels"), [None]
        run = partial(forward, *args, **kwargs | {"return_dict": True})
        try:
            output = run(logits_to_keep=1)
        finally:
            states = base_output.pop()
        ignored, targets = kwargs.get("ignore_index", IGNORED_LABEL), kwargs.get("shift_labels")
        targets = pad(labels[..., 1:], (0, 1), value=ignored) if targets is None else targets
        kind = type(states)

        def chunk_loss(rows: Tensor, ids: Tensor) -> Tensor:
            logits = _run_head(model.base_model, run, kind(last_hidden_state=rows[None]))
            return cross_entropy(logits[0].float(), ids, ignore_index=ignored, reduction="none")

        hidden, width = states[0], output.logits.shape[-1]
        targets = targets.to(hidden.device).flatten()
        losses = _token_losses(chunk_loss, hidden.flatten(0, 1), targets, width, axis)
        loss = labelled_loss(-losses, targets != ignored, kwargs.get("num_items_in_batch"))
        return type(output)(loss=loss)

    patch.wrap(model.base_model, run_base)
    patch.wrap(model, run_model)


def _has_plain_loss(model: Any, forward: Callable[..., Any]) -> bool:
    return (
        getattr(forward, "__module__", "").startswith("transformers.")
        and getattr(model.loss_function, "__name__", "") == "ForCausalLMLoss"
        and not any(value for name, value in vars(model.config).items() if "z_loss" in name)
    )


def _run_head(base: Any, run_model: Callable[..., Any], states: Any) -> Tensor:
    """Runs the model's own code from hidden states to logits, with any scaling or capping."""
    real, base.forward = base.forward, lambda *_, **__: states
    try:
        logits: Tensor = run_model(logits_to_keep=0).logits
    finally:
        base.forward = real
    return logits


def _token_losses(
    chunk_loss: Callable[..., Tensor], hidden: Tensor, targets: Tensor, width: int, axis: Axis
) -> Tensor:
    ranges = axis.divide(targets.numel())
    ours = slice(ranges[axis.rank].start, ranges[axis.rank].stop)
    count = -(-len(ranges[0]) * width // CHUNK)  # The same on every rank.
    rows, ids = (each[ours].tensor_split(count) for each in (hidden, targets))
    losses = [
        checkpoint(chunk_loss, *chunk, use_reentrant=False) if count > 1 else chunk_loss(*chunk)
        for chunk in zip(rows, ids, strict=True)
    ]
    everyones = collectives.gather_from_region(torch.cat(losses), 0, ranges, axis)
    return collectives.copy_to_region(everyones, axis)
