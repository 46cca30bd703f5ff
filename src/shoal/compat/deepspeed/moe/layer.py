"""`MoE`, which has all experts under their global numbers, and values for this rank's."""

import copy
import os
import warnings
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from shoal._utils.torch_internals import version
from shoal._validation import require_choice, require_integer
from shoal.compat.deepspeed._meta import drop_values
from shoal.compat.deepspeed.config.settings import SEE_DOCS
from shoal.compat.deepspeed.moe._gate import TopKGate
from shoal.errors import ConfigError
from shoal.parallel.expert_list import ExpertList


class MoE(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = 1,
        ep_size: int = 1,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 4,
        use_residual: bool = False,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        use_tutel: bool = False,
        enable_expert_tensor_parallelism: bool = False,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        super().__init__()
        for name, count in {"num_experts": num_experts, "ep_size": ep_size, "k": k}.items():
            require_integer(name, count, least=1)
        require_choice(
            "noisy_gate_policy", noisy_gate_policy or "None", ("None", "Jitter", "RSample")
        )
        if num_experts % ep_size or k > num_experts:
            raise ConfigError(
                f"num_experts is {num_experts}, and must be a multiple of ep_size ({ep_size}) and "
                f"at least k ({k})."
            )
        if enable_expert_tensor_parallelism:
            raise ConfigError(f"Shoal's MoE has no enable_expert_tensor_parallelism. {SEE_DOCS}")
        if use_tutel:
            warnings.warn("use_tutel has no effect, as Shoal routes tokens itself.", stacklevel=2)
        if noisy_gate_policy == "RSample" and k > 1:
            warnings.warn("As in DeepSpeed, RSample has no effect unless k is 1.", stacklevel=2)
        self.num_experts, self.ep_size, self.use_residual = num_experts, ep_size, use_residual
        self.num_local_experts = num_experts // ep_size
        self.expert_group_name = f"ep_size_{ep_size}"
        gate = TopKGate(
            hidden_size,
            num_experts,
            k,
            capacity_factor,
            eval_capacity_factor,
            min_capacity,
            noisy_gate_policy,
            drop_tokens,
            use_rts,
            top2_2nd_expert_sampling,
        )
        self.deepspeed_moe = _Mixture(gate, experts := self._copy_experts(expert))
        self._versions = [(parameter, version(parameter)) for parameter in experts.parameters()]
        if use_residual:
            self.mlp, self.coefficient = expert, nn.Linear(hidden_size, 2)

    def forward(
        self, hidden_states: Tensor, used_token: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the output, the loss that balances the experts, and each one's token count."""
        mixture = self.deepspeed_moe
        if used_token is not None and mixture.gate.k > 1:
            warnings.warn("As in DeepSpeed, used_token has no effect unless k is 1.", stacklevel=2)
        output = mixture(hidden_states, used_token)
        if self.use_residual:
            dense = self.mlp(hidden_states)
            dense = dense[0] if isinstance(dense, tuple) else dense
            shares = self.coefficient(hidden_states).softmax(-1)
            output = output * shares[..., :1] + dense * shares[..., 1:]
        return output, mixture.l_aux, mixture.exp_counts

    def set_deepspeed_parallelism(self, use_data_before_expert_parallel_: bool = False) -> None:
        """Does nothing, as the engine forms the expert groups."""

    def _check_writes(self) -> None:
        """DeepSpeed numbers each rank's experts from 0, and here those may be another rank's."""
        written = {p.is_meta for p, before in self._versions if version(p) > before}
        has_own = not all(parameter.is_meta for parameter, _ in self._versions)
        self._versions.clear()
        if has_own and written == {True}:
            raise ConfigError(
                "The script gave values only to experts of other ranks. In Shoal, "
                f"deepspeed_experts has all {self.num_experts} under their global numbers, and not "
                f"just this rank's {self.num_local_experts}. Fill them all, on every rank."
            )

    def _copy_experts(self, expert: nn.Module) -> ExpertList:
        """Those of other ranks take no memory, and no random numbers if the script resets them."""
        rank = dist.get_rank() if dist.is_initialized() else os.environ.get("RANK")
        copies = []
        for number in range(self.num_experts):
            copies.append(copy.deepcopy(expert))
            is_ours = rank is None or number // self.num_local_experts == int(rank) % self.ep_size
            for parameter in copies[-1].parameters():
                vars(parameter).update(allreduce=False, group_name=self.expert_group_name)
                if not is_ours:
                    drop_values(parameter)
        return ExpertList(copies, self.ep_size)


class _Mixture(nn.Module):
    def __init__(self, gate: TopKGate, experts: ExpertList) -> None:
        super().__init__()
        self.gate = gate
        self.experts: Any = nn.ModuleDict({"deepspeed_experts": experts})

    def forward(self, hidden: Tensor, used: Tensor | None) -> Tensor:
        tokens, experts = hidden.reshape(-1, hidden.shape[-1]), self.experts.deepspeed_experts
        self.l_aux, weights, choices, self.exp_counts = self.gate(tokens, used)
        targets = choices.flatten()  # What is dropped sorts last.
        *counts, _ = targets.bincount(minlength=len(experts) + 1).tolist()
        routes = targets.argsort(stable=True)[: sum(counts)]
        results = experts(tokens[routes // self.gate.k], counts)
        by_route = results.new_zeros(len(targets), results.shape[1]).index_copy(0, routes, results)
        combined: Tensor = (by_route.unflatten(0, choices.shape) * weights[..., None]).sum(1)
        return combined.to(results.dtype).reshape(hidden.shape)


def find_degree(model: nn.Module) -> int:
    """The number of ranks that divide the model's experts."""
    layers = [each for each in model.modules() if isinstance(each, MoE)]
    for layer in layers:
        layer._check_writes()
    degrees = {layer.ep_size for layer in layers} - {1}
    if len(degrees) > 1:
        raise ConfigError(
            f"The model's MoE layers have an ep_size of {' and '.join(map(str, sorted(degrees)))}. "
            "Shoal has one expert axis, so give each the same, or 1. That changes no result."
        )
    return max(degrees, default=1)
