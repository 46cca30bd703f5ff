"""A causal language model's loss where sequences are split, a chunk of tokens at a time.

Each rank takes its range of tokens through the fused head. Any other head is checkpointed.
"""

import operator
import warnings
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.utils.checkpoint import checkpoint

from shoal._utils.patching import patched
from shoal.comm.mesh import Axis
from shoal.hf.fusion.causal_lm import FusedCausalLm
from shoal.hf.fusion.forward import fused_as
from shoal.hf.fusion.logits import LazyLogits
from shoal.hf.models import IGNORED_LABEL
from shoal.kernels.cross_entropy import expect_gradient, labelled_loss, target_log_probabilities
from shoal.parallel import collectives
from shoal.parallel.decoder import names_in
from shoal.parallel.model_patch import ModelPatch

CHUNK = 1 << 24  # The most logits of an unfused head that a rank holds at once.
_KEPT_OUTPUTS = ("loss", "aux_loss", "router_logits")


def add_chunked_loss(patch: ModelPatch, model: Any, stack: Any, axis: Axis) -> None:
    """Other kinds of model keep their own loss, which every rank computes in full."""
    if not type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        return
    stack_output: list[Any] = []
    fused = fused_as(model, FusedCausalLm) or SimpleNamespace(leaves_loss=False)

    def run_stack(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        stack_output[:] = [output] * len(stack_output)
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
        run = partial(forward, *args, **kwargs | {"return_dict": True})
        # The model calls this as its loss function, and then adds any term of its own.
        chunked = partial(_chunked_loss, stack, stack_output, run, axis, fused)
        plain, model.loss_function, stack_output[:] = model.loss_function, chunked, [None]
        try:
            with patched(fused, leaves_loss=True):
                output = run(logits_to_keep=1)
        finally:
            model.loss_function, stack_output[:] = plain, []
        return type(output)(**{key: output[key] for key in _KEPT_OUTPUTS if key in output})

    patch.wrap(stack, run_stack)
    patch.wrap(model, run_model)


def _has_plain_loss(model: Any, forward: Callable[..., Any]) -> bool:
    return (
        getattr(forward, "__module__", "").startswith("transformers.")
        and "loss_function" in names_in(type(model).forward)
        and getattr(model.loss_function, "__name__", "") == "ForCausalLMLoss"
        and not any(value for name, value in vars(model.config).items() if "z_loss" in name)
    )


def _chunked_loss(
    stack: Any,
    stack_output: list[Any],
    run_model: Callable[..., Any],
    axis: Axis,
    fused: Any,
    /,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = IGNORED_LABEL,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """From `logits` on, these are the arguments of Transformers' `ForCausalLMLoss`."""
    kind, hidden = type(stack_output[0]), stack_output[0][0]
    if shift_labels is None:
        shift_labels = pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.flatten()
    is_labelled, ranges = targets != ignore_index, axis.divide(len(targets))
    ours = slice(ranges[axis.rank].start, ranges[axis.rank].stop)

    def run_head(rows: Tensor) -> Any:
        return _run_head(stack, run_model, kind(last_hidden_state=rows[None]))

    def log_probabilities(rows: Tensor, ids: Tensor) -> Tensor:
        scores = run_head(rows)[0].float()
        return -cross_entropy(scores, ids, ignore_index=ignore_index, reduction="none")

    rows = hidden.flatten(0, 1)[ours]
    if isinstance(logits, LazyLogits) and logits.as_head():
        lazy, ids, has_label = run_head(rows), targets[ours].cpu(), is_labelled.cpu()
        # The backward pass of the gather below adds up the ranks' equal gradients.
        expected = expect_gradient(has_label, num_items_in_batch) * axis.size
        head, rows = lazy.as_head(), lazy.inputs.hidden[0]
        own = target_log_probabilities(rows, head, ids, has_label[ours], expected)
    else:
        count = -(-len(ranges[0]) * vocab_size // CHUNK)  # The same on every rank.
        run = partial(checkpoint, use_reentrant=False) if count > 1 else operator.call
        chunks = rows.tensor_split(count), targets[ours].to(hidden.device).tensor_split(count)
        with patched(fused, leaves_loss=False):
            own = torch.cat([run(log_probabilities, *each) for each in zip(*chunks, strict=True)])
    if axis.size > 1:
        own = collectives.copy_to_region(collectives.gather_from_region(own, 0, ranges, axis), axis)
    return labelled_loss(own, is_labelled.to(hidden.device), num_items_in_batch)


def _run_head(stack: Any, run_model: Callable[..., Any], states: Any) -> Tensor:
    """Runs the model's own code from hidden states to logits, with any scaling or capping."""
    real, stack.forward = stack.forward, lambda *_, **__: states
    try:
        logits: Tensor = run_model(labels=None, logits_to_keep=0).logits
    finally:
        stack.forward = real
    return logits
