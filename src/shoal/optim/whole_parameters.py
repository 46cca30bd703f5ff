"""Any other optimizer: its own `step` runs, on the rank that owns each whole parameter."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shoal.optim.rule import Group, Needs, Rule, Shard, State
from shoal.optim.stores import Store

# The least that they keep. Of any other, nothing is known.
_STATE_ARRAYS = dict.fromkeys(["ASGD", "Adagrad", "Lion", "Muon", "RMSprop"], 1)
_STATE_ARRAYS |= dict.fromkeys(
    ["Adadelta", "Adamax", "Lamb", "MuonWithAdam", "NAdam", "RAdam", "Rprop"], 2
)


class WholeRule(Rule):
    def __init__(self, optimizer: torch.optim.Optimizer, needs: Needs) -> None:
        super().__init__(optimizer)
        self.needs = needs
        self._stand_ins: dict[nn.Parameter, nn.Parameter] = {}

    def state_arrays(self, group: Group) -> int:
        return 1 if group.get("use_muon") else _STATE_ARRAYS.get(self.kind, 0)

    def keep_state_of(self, spans: Mapping[nn.Parameter, range], store: Store) -> None:
        for _, parameter in self.held():
            state = self.optimizer.state.get(parameter, {})
            made_on_meta = any(isinstance(v, Tensor) and v.is_meta for v in state.values())
            if made_on_meta or (parameter.numel() and parameter not in spans):
                self.optimizer.state.pop(parameter, None)
                continue
            for name, value in state.items():
                if isinstance(value, Tensor) and name != "step":  # Torch counts steps on the host.
                    state[name] = value.to(parameter.device)

    def state_of(self, parameter: nn.Parameter) -> State:
        state: State = self.optimizer.state.get(self._stand_ins.get(parameter, parameter), {})
        return state

    def replace_state(self, states: Mapping[nn.Parameter, State]) -> None:
        for parameter, state in states.items():
            self.optimizer.state.pop(key := self._stand_ins.get(parameter, parameter), None)
            if state:
                self.optimizer.state[key] = state

    def update(self, shards: Mapping[nn.Parameter, Shard], scale: float) -> None:
        ours = {parameter: shards[parameter] for _, parameter in self.held() if parameter in shards}
        if not ours:
            return
        stepped = {parameter: self._stand_in(parameter, shard) for parameter, shard in ours.items()}
        groups = self.optimizer.param_groups
        members, views = [group["params"] for group in groups], [p.data for p in ours]
        try:
            for parameter, shard in ours.items():
                stepped[parameter].data = shard.master.view(parameter.shape)
                stepped[parameter].grad = shard.gradient.mul_(scale).view(parameter.shape)
            for group in groups:
                group["params"] = [self._stand_ins.get(p, p) for p in group["params"]]
            self.optimizer.step()
            for parameter, shard in ours.items():
                # Both copies are free unless needed. Some optimizers assign to `.data`.
                shard.master.view(parameter.shape).copy_(stepped[parameter].detach())
                shard.weight.copy_(shard.master)
        finally:
            for group, original in zip(groups, members, strict=True):
                group["params"] = original
            for parameter, view in zip(ours, views, strict=True):
                stepped[parameter].grad, parameter.data = None, view

    def _stand_in(self, parameter: nn.Parameter, shard: Shard) -> nn.Parameter:
        """What the optimizer sees in place of a half-precision parameter: its master."""
        if shard.master is shard.weight:
            return parameter
        if parameter not in self._stand_ins:
            stand_in = self._stand_ins[parameter] = nn.Parameter(shard.master.view(parameter.shape))
            vars(stand_in).update(vars(parameter))
            self.optimizer.state[stand_in] = {
                name: value.float() if getattr(value, "dtype", None) == parameter.dtype else value
                for name, value in self.optimizer.state.pop(parameter, {}).items()
            }
        return self._stand_ins[parameter]
