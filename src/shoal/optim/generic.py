"""Runs an optimizer with no fused kernel: its own `step`, on the whole parameters of this rank."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from types import MethodType

import torch
from torch import Tensor, nn

from shoal._utils.patching import emptied, patched
from shoal._utils.tensors import shaped_like
from shoal._utils.torch_internals import step_hooks, tree_leaves, tree_map_only
from shoal.optim import registry, subclasses
from shoal.optim.wrapper import Group, OptimizerWrapper, Shard, State, Traits, master_dtype


class GenericWrapper(OptimizerWrapper):
    def __init__(self, optimizer: torch.optim.Optimizer, traits: Traits) -> None:
        super().__init__(optimizer, traits)
        self._step = registry.own_step(optimizer) or MethodType(type(optimizer).step, optimizer)
        self._stand_ins: dict[nn.Parameter, nn.Parameter] = {}
        self._originals: dict[nn.Parameter, nn.Parameter] = {}  # The inverse.

    def state_arrays(self, group: Group) -> int:
        return 1 if group.get("use_muon") else self.traits.state_arrays

    def take_state(self, parameter: nn.Parameter, whole: State) -> None:
        self.local_state.pop(parameter, None)
        part = self._parts.get(parameter)
        if part and whole and not any(getattr(v, "is_meta", False) for v in tree_leaves(whole)):
            place = partial(_place, part.like.dtype, part.device)
            self.local_state[parameter] = {
                # Torch counts steps on the host.
                name: value if name == "step" else tree_map_only(Tensor, place, value)
                for name, value in whole.items()
            }

    def state_of(self, parameter: nn.Parameter) -> State:
        return subclasses.pack(self.local_state.get(parameter, {}))

    def in_torch_form(self, state: State) -> State:
        return subclasses.unpack(state)

    def replace_state(self, states: Mapping[nn.Parameter, State]) -> None:
        for parameter, state in states.items():
            self.local_state.pop(parameter, None)
            if state:
                self.local_state[parameter] = subclasses.unpack(state)

    def update(self, shards: Mapping[nn.Parameter, Shard], scale: float) -> None:
        """A rank with no parameter of its own steps too, as groups may count the steps."""
        assert scale == 1
        ours = {p: shards[p] for _, p in self.parameters() if p in shards}
        stepped = {parameter: self._to_step(parameter, shard) for parameter, shard in ours.items()}
        groups, parameters = self.optimizer.param_groups, [p for _, p in self.parameters()]
        originals, views = [group["params"] for group in groups], [p.data for p in stepped.values()]
        shown = [parameter.grad for parameter in parameters]
        state = defaultdict(dict, {stepped.get(k, k): v for k, v in self.local_state.items()})
        try:
            for parameter in parameters:
                parameter.grad = None
            for parameter, shard in ours.items():
                like = self._parts[parameter].like
                stepped[parameter].data = shaped_like(shard.master, like)
                stepped[parameter].grad = shaped_like(shard.gradient, like)
            for group in groups:
                group["params"] = [stepped.get(p, p) for p in group["params"]]
            hooks = [table for tables in step_hooks(self.optimizer) for table in tables]
            with patched(self.optimizer, state=state), emptied(hooks):
                self._step()
            for parameter, shard in ours.items():
                # Some optimizers assign to `.data`. A copy onto the same memory costs nothing.
                like = self._parts[parameter].like
                shaped_like(shard.master, like).copy_(stepped[parameter].detach())
                shard.weight.copy_(shard.master)
        finally:
            for group, original in zip(groups, originals, strict=True):
                group["params"] = original
            for each, view in zip(stepped.values(), views, strict=True):
                each.grad, each.data = None, view
            for parameter, grad in zip(parameters, shown, strict=True):
                parameter.grad = grad
            self.local_state = defaultdict(dict, {self.original(k): v for k, v in state.items()})

    def original(self, stepped: nn.Parameter) -> nn.Parameter:
        """The parameter that the optimizer's own step knows as `stepped`."""
        return self._originals.get(stepped, stepped)

    def _to_step(self, parameter: nn.Parameter, shard: Shard) -> nn.Parameter:
        """The parameter itself, or a stand-in if that has 16 bits or is only a slice."""
        like, master = self._parts[parameter].like, shard.master
        if (master.dtype, like.shape) == (parameter.dtype, parameter.shape):
            return parameter
        if parameter not in self._stand_ins:
            self._stand_ins[parameter] = nn.Parameter(master.new_zeros(()).expand(like.shape))
            vars(self._stand_ins[parameter]).update(vars(parameter))
            self._originals[self._stand_ins[parameter]] = parameter
        return self._stand_ins[parameter]


def _place(dtype: torch.dtype, device: torch.device, value: Tensor) -> Tensor:
    """State that has a 16-bit parameter's dtype gets that of its master weights."""
    return value.to(device, master_dtype(dtype) if value.dtype == dtype else value.dtype)
