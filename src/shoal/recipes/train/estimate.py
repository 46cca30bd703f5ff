"""Estimates a run's time and memory, from the model's sizes and two timed matrix products."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shoal.kernels import ops
from shoal.recipes.train.data import Data
from shoal.recipes.train.recipe import Recipe
from shoal.sharding.params.precision import DTYPES
from shoal.system import devices
from shoal.system.memory import available_memory

_EFFICIENCY = 0.75  # The share of a pass that its matrix products take.
_PROCESS_BYTES = 350 * 10**6  # Python, torch and Transformers, in the launcher and in each rank.


@dataclass(frozen=True)
class Estimate:
    seconds: float
    memory: dict[str, int]  # Bytes by purpose.
    place: str  # What that is for.
    available: int


@dataclass(frozen=True)
class _Sizes:
    hidden: int
    layers: int
    vocabulary: int
    body: int  # The parameters outside the embeddings that one token uses.

    @staticmethod
    def of(model: Any) -> "_Sizes":
        config = model.config.get_text_config()
        vocabulary, hidden = model.get_input_embeddings().weight.shape
        ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        active = getattr(config, "num_experts_per_tok", None)
        body = sum(
            p.numel() * active // len(p)
            if active and "experts" in name and p.ndim == 3
            else p.numel()
            for name, p in model.named_parameters()
            if p not in ends
        )
        return _Sizes(hidden, getattr(config, "num_hidden_layers", 1), vocabulary, body)

    def forward_flops(self, tokens: float, targets: float, context: float) -> float:
        attention = self.layers * self.hidden * context
        return 2 * (tokens * (self.body + attention) + targets * self.vocabulary * self.hidden)


def estimate_run(
    recipe: Recipe,
    data: Data,
    meta_models: Sequence[Any],
    needs: dict[str, int],
    ranks: int,
    hosts: int,
) -> Estimate:
    """`needs` is the bytes of the models' state, and `ranks` are those of one host."""
    device = devices.select(devices.accelerator() or "cpu", 0) if devices.count() else None
    own, frozen = _Sizes.of(meta_models[0]), _Sizes.of(meta_models[-1])
    training, held_out = data.splits
    tokens = targets = squares = 0.0  # The means of a sample.
    for samples, count in zip(data.sources, training.counts, strict=True):
        share, statistics = count / len(training) / len(samples), samples.statistics
        tokens, targets = tokens + share * statistics.tokens, targets + share * statistics.targets
        squares += share * sum(length**2 * n for length, n in statistics.lengths.items())
    context, longest = squares / tokens, max(max(s.statistics.lengths) for s in data.sources)
    if recipe.generates:
        tokens /= 1 + (recipe.objective == "distill" and not recipe.teacher)
        targets, context = (
            recipe.group_size * recipe.max_new_tokens,
            context + recipe.max_new_tokens,
        )
        tokens, longest = recipe.group_size * tokens + targets, 0

    steps, size = recipe.count_steps(len(training)), recipe.micro_batch_size
    trained = recipe.steps * recipe.batch_size if recipe.steps else recipe.epochs * len(training)
    evaluated = len(held_out) * (1 + -(-steps // recipe.count_steps_between_evaluations(steps)))
    passes = (2 if recipe.lora_rank else 3) + recipe.activation_checkpointing
    flops = own.forward_flops(tokens, targets, context) * (passes * trained + evaluated)
    if recipe.needs_frozen_model:
        flops += frozen.forward_flops(tokens, targets, context) * (trained + evaluated)
    # A step reads and writes its state, and a micro-batch its gradient. Decoding reads the weights.
    moved = 2 * sum(needs.values()) * steps + 2 * needs["gradients"] * trained / size
    moved += (
        recipe.generates * recipe.max_new_tokens * needs["weights"] * (trained + evaluated) / size
    )
    dtype = DTYPES[recipe.precision]
    rate, bandwidth = _measure(own.hidden, min(round(size * tokens), 4096), dtype, device)
    busy = min(ranks * hosts, recipe.micro_batches * recipe.replica_size)
    seconds = (flops / rate / _EFFICIENCY + moved / bandwidth) / (busy if device else busy / ranks)

    in_pass = max(size * tokens, longest + (size - 1) * tokens) / recipe.replica_size
    # A block keeps about a number for each of its matrices' rows.
    kept = own.layers * own.hidden if recipe.activation_checkpointing else own.body / own.hidden
    logits = (256 if recipe.objective == "sft" else 3 * size * targets) * own.vocabulary
    activations = dtype.itemsize * (in_pass * kept + logits)
    activations += 4 * own.vocabulary * own.hidden * (not recipe.lora_rank)  # The head's gradient.
    if device:
        memory = {name: n * recipe.replicas // (ranks * hosts) for name, n in needs.items()}
        memory["activations"] = round(activations)
        return Estimate(seconds, memory, "on each GPU", devices.free_memory(device) or 0)
    memory = {name: n * recipe.replicas // hosts for name, n in needs.items()}
    memory |= {"activations": round(ranks * activations), "processes": (ranks + 1) * _PROCESS_BYTES}
    return Estimate(seconds, memory, "on this host", available_memory())


def _measure(
    hidden: int, rows: int, dtype: torch.dtype, device: torch.device | None
) -> tuple[float, float]:
    """The FLOPs and the bytes per second of one GPU, or of all cores."""
    multiply = torch.matmul if device else lambda a, b: ops.matmul(a, b, None)

    def seconds(rows: int, columns: int) -> float:
        x, weight = (torch.ones(n, hidden, dtype=dtype, device=device) for n in (rows, columns))
        times = []
        for _ in range(5):
            started = time.perf_counter()
            multiply(x, weight.T)[0, 0].item()
            times.append(time.perf_counter() - started)
        return min(times)

    large = (1 << 26) // hidden  # More than a cache holds.
    rate = 2 * rows * hidden * 4 * hidden / seconds(rows, 4 * hidden)
    return rate, large * hidden * dtype.itemsize / seconds(1, large)
