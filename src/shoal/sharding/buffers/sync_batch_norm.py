"""`SyncBatchNorm` on the CPU, for which torch has no kernel.

Forward: the ranks all-gather their counts, means and variances. Backward: they all-reduce the two
sums by which each sample's gradient depends on all others.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from shoal.optim.wrapper import master_dtype


class CpuForward:
    """Gives one layer its `forward`, until `remove`."""

    def __init__(self, module: nn.SyncBatchNorm) -> None:
        self._attributes = vars(module)
        self._attributes["forward"] = partial(_forward, module)

    def remove(self) -> None:
        self._attributes.pop("forward", None)


def find_sync_norms(model: nn.Module) -> Iterator[nn.SyncBatchNorm]:
    return (module for module in model.modules() if isinstance(module, nn.SyncBatchNorm))


def _forward(module: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    group = module.process_group
    if not (module.training and input.is_cpu and dist.is_initialized()):
        return type(module).forward(module, input)
    if input.ndim < 2 or input.shape[1] != module.num_features:
        raise ValueError(
            f"SyncBatchNorm({module.num_features}) got an input of shape {tuple(input.shape)}."
        )
    with torch.no_grad():
        count, mean, variance = _gather_statistics(input, group)
        if count < 2:
            raise ValueError("SyncBatchNorm needs more than one value per channel when training.")
        if module.track_running_stats:
            _update_running(module, mean, variance * (count / (count - 1)))
    statistics = (each.to(master_dtype(input.dtype)) for each in (mean, variance))
    arguments = input, module.weight, module.bias, *statistics, module.eps, count, group
    output: Tensor = _Normalize.apply(*arguments)  # type: ignore[no-untyped-call]
    return output


def _gather_statistics(input: Tensor, group: Any) -> tuple[int, Tensor, Tensor]:
    ours = input.new_zeros(3, input.shape[1], dtype=torch.float64)
    if input.numel():
        precise = input.to(master_dtype(input.dtype))
        ours[2], ours[1] = torch.var_mean(precise, _other_dims(input), correction=0)
        ours[0] = input.numel() // input.shape[1]
    gathered = [torch.empty_like(ours) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, ours, group)
    counts, means, variances = torch.stack(gathered, 1)
    count = int(counts[:, 0].sum())
    mean = (counts * means).sum(0) / count
    return count, mean, (counts * (variances + (means - mean).square())).sum(0) / count


def _update_running(module: Any, mean: Tensor, variance: Tensor) -> None:
    module.num_batches_tracked += 1
    share = 1 / int(module.num_batches_tracked) if module.momentum is None else module.momentum
    module.running_mean.lerp_(mean.to(module.running_mean), share)
    module.running_var.lerp_(variance.to(module.running_var), share)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, *rest: Any) -> Tensor:
        weight, bias, mean, variance, context.eps, context.count, context.group = rest
        context.save_for_backward(input, weight, mean, variance)
        weight, bias = (None if each is None else each.to(mean) for each in (weight, bias))
        return functional.batch_norm(input, mean, variance, weight, bias, eps=context.eps)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, variance = context.saved_tensors
        dims, shape = _other_dims(input), (-1, *[1] * (input.ndim - 2))
        scale, gradient = (variance + context.eps).rsqrt().view(shape), gradient.to(mean.dtype)
        normalized = (input - mean.view(shape)).mul_(scale)
        sums = torch.stack([(gradient * normalized).sum(dims), gradient.sum(dims)])
        gradients: list[Tensor | None] = [None, *sums.clone()]
        if context.needs_input_grad[0]:
            dist.all_reduce(sums, group=context.group)
            along, average = (each.view(shape) / context.count for each in sums)
            scale = scale if weight is None else scale * weight.view(shape)
            gradients[0] = normalized.mul_(-along).add_(gradient).sub_(average).mul_(scale)
        wanted = zip(gradients, context.needs_input_grad, strict=False)
        return *(each if is_needed else None for each, is_needed in wanted), *[None] * 5


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.ndim)]
