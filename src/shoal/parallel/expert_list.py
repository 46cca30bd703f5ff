"""Expert parallelism for experts that are separate modules, as in DeepSpeed's `MoE`.

Each rank of an expert group holds a run of whole experts. Nothing is known of the model around
them, so a rank cannot make up a pass to serve the others, as it does in `experts.py`. The group
must make the same passes, and each is announced so that a difference is an error.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.formatting import describe_by_rank
from shoal.comm.mesh import Axis, Mesh
from shoal.errors import ConfigError, MismatchError, ShoalError
from shoal.parallel import collectives
from shoal.parallel.model_patch import ModelPatch


class ExpertList(nn.ModuleList):
    def __init__(self, experts: Iterable[nn.Module], degree: int = 1) -> None:
        """`degree` ranks will divide them, and each needs values only for its own."""
        super().__init__(experts)
        self.degree = degree

    def forward(self, rows: Tensor, counts: list[int]) -> Tensor:
        """`rows` are sorted by expert, and `counts` says how many each gets."""
        if self.degree > 1 and not rows.is_meta and any(p.is_meta for p in self.parameters()):
            raise ShoalError(
                "Some of these experts are on other ranks. Call the model after its engine is made."
            )
        return _run_each(list(self), rows, counts)


class ExpertLockstep:
    """It stands where an `ExpertServer` does, and checks that no rank needs to be served."""

    def __init__(self, axis: Axis, most_experts: int) -> None:
        self._axis, self._width = axis, 128 + 10 * most_experts

    def announce_backward(self) -> None:
        self._announce("a backward pass")

    def serve(self, backward: Callable[[Tensor], None]) -> None:
        self._announce("a call of the engine")

    def dispatch_and_combine(
        self, name: str, experts: ExpertList, _: Any, rows: Tensor, counts: list[int]
    ) -> Tensor:
        axis, ranges = self._axis, self._axis.divide(len(experts))
        ours, mode = ranges[axis.rank], " with gradients" * torch.is_grad_enabled()
        all_counts = self._announce(f"{name!r}{mode}", counts)
        coming = [theirs[ours.start : ours.stop] for theirs in all_counts]
        sends, receives = [sum(counts[r.start : r.stop]) for r in ranges], list(map(sum, coming))
        dispatched = collectives.all_to_all(rows, sends, receives, axis)
        # They arrive sorted by rank, and each expert takes all of its rows at once.
        repeats = torch.tensor(coming, device=rows.device).flatten()
        local_ids = torch.arange(len(ours), device=rows.device).repeat(axis.size)
        order = local_ids.repeat_interleave(repeats, output_size=sum(receives)).argsort(stable=True)
        totals = list(map(sum, zip(*coming, strict=True)))
        results = _run_each([experts[number] for number in ours], dispatched[order], totals)
        if not results.requires_grad and any(p.requires_grad for p in experts.parameters()):
            results.requires_grad_()  # Another rank's experts train, and need this one's gradients.
        return collectives.all_to_all(results[order.argsort()], receives, sends, axis)

    def _announce(self, place: str, counts: Sequence[int] = ()) -> list[list[int]]:
        places, all_counts = zip(*self._axis.all_gather([place, counts], self._width), strict=True)
        if len(set(places)) > 1:
            raise MismatchError(
                "The ranks of an expert group, numbered within it, have come to different places:\n"
                f"{describe_by_rank(places)}\nEach has experts that the others need, so give them "
                "the same number of batches, in evaluation too."
            )
        return list(all_counts)


def parallelise_expert_lists(patch: ModelPatch, mesh: Mesh) -> ExpertLockstep | None:
    axis, modules = mesh.expert, patch.model.named_modules()
    found = {name: m for name, m in modules if isinstance(m, ExpertList) and m.degree > 1}
    if not found or axis.size == 1:
        return None
    if max(mesh.tensor.size, mesh.sequence.size) > 1:
        raise ConfigError(
            f"The experts of {next(iter(found))!r} cannot be divided under tensor or sequence "
            "parallelism. Drop that, or keep all experts on every rank."
        )
    lockstep = ExpertLockstep(axis, max(map(len, found.values())))
    for name, experts in found.items():
        if experts.degree != axis.size:
            raise ConfigError(
                f"{name!r} was built for {experts.degree} ranks, and expert_parallel is "
                f"{axis.size}. Make them equal."
            )
        for rank, numbers in enumerate(axis.divide(len(experts))):
            for expert in (experts[number] for number in numbers):
                patch.start_from(expert.modules(), "expert", rank)
                for parameter in expert.parameters():
                    patch.place(parameter, [rank], "expert")
        patch.wrap(experts, partial(lockstep.dispatch_and_combine, name, experts))
    return lockstep


def _run_each(experts: Sequence[nn.Module], rows: Tensor, counts: list[int]) -> Tensor:
    """An expert with no rows gets one of zeros, so that its gradient is zero and not missing."""
    results = []
    for expert, own in zip(experts, rows.split(counts), strict=True):
        given = own if len(own) else torch.cat([own, own.new_zeros(1, *own.shape[1:])])
        result = expert(given)
        results.append((result[0] if isinstance(result, tuple) else result)[: len(own)])
    return torch.cat(results)
