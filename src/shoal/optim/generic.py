"""Runs an optimizer with no fused kernel: its own `step`, on the whole parameters of this rank."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shoal.optim.stores import Store
from shoal.optim.wrapper import Group, OptimizerWrapper, Shard, State, Traits


class GenericWrapper(OptimizerWrapper):
    def __init__(self, optimizer: torch.optim.Optimizer, traits: Traits) -> None:
        super().__init__(optimizer, traits)
        self._masters: dict[nn.Parameter, nn.Parameter] = {}

    def state_arrays(self, group: Group) -> int:
        return 1 if group.get("use_muon") else self.traits.state_arrays

    def shard_state(self, spans: Mapping[nn.Parameter, range], store: Store) -> None:
        for _, parameter in self.parameters():
            state = self.optimizer.state.get(parameter, {})
            made_on_meta = any(isinstance(v, Tensor) and v.is_meta for v in state.values())
            if made_on_meta or (parameter.numel() and parameter not in spans):
                self.optimizer.state.pop(parameter, None)
                continue
            for name, value in state.items():
                if isinstance(value, Tensor) and name != "step":  # Torch counts steps on the host.
                    state[name] = value.to(parameter.device)

    def state_of(self, parameter: nn.Parameter) -> State:
        state: State = self.optimizer.state.get(self._masters.get(parameter, parameter), {})
        return state

    def replace_state(self, states: Mapping[nn.Parameter, State]) -> None:
        for parameter, state in states.items():
            self.optimizer.state.pop(key := self._masters.get(parameter, parameter), None)
            if state:
                self.optimizer.state[key] = state

    def update(self, shards: Mapping[nn.Parameter, Shard], scale: float) -> None:
        ours = {
            parameter: shards[parameter]
            for _, parameter in self.parameters()
            if parameter in shards
        }
        if not ours:
            return
        stepped = {
            parameter: self._master_of(parameter, shard) for parameter, shard in ours.items()
        }
        groups = self.optimizer.param_groups
        originals, views = [group["params"] for group in groups], [p.data for p in ours]
        try:
            for parameter, shard in ours.items():
                stepped[parameter].data = shard.master.view(parameter.shape)
                stepped[parameter].grad = shard.gradient.mul_(scale).view(parameter.shape)
            for group in groups:
                group["params"] = [self._masters.get(p, p) for p in group["params"]]
            self.optimizer.step()
            for parameter, shard in ours.items():
                # Some optimizers assign to `.data`. A copy onto the same memory costs nothing.
                shard.master.view(parameter.shape).copy_(stepped[parameter].detach())
                shard.weight.copy_(shard.master)
        finally:
            for group, original in zip(groups, originals, strict=True):
                group["params"] = original
            for parameter, view in zip(ours, views, strict=True):
                stepped[parameter].grad, parameter.data = None, view

    def _master_of(self, parameter: nn.Parameter, shard: Shard) -> nn.Parameter:
        """The parameter that the optimizer steps: for a 16-bit one, its fp32 master weight."""
        if shard.master is shard.weight:
            return parameter
        if parameter not in self._masters:
            master = self._masters[parameter] = nn.Parameter(shard.master.view(parameter.shape))
            vars(master).update(vars(parameter))
            self.optimizer.state[master] = {
                name: value.float() if getattr(value, "dtype", None) == parameter.dtype else value
                for name, value in self.optimizer.state.pop(parameter, {}).items()
            }
        return self._masters[parameter]
