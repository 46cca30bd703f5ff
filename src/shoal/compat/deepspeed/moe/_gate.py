"""The gates of `MoE`, after GShard (Lepikhin et al., 2020) and Switch (Fedus et al., 2021).

They draw the random numbers that DeepSpeed's do, in the same order, so one seed gives one routing.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Gumbel, Uniform

_JITTER = 0.01


class Routing(NamedTuple):
    """The first and last are where DeepSpeed has them, for scripts that hook the gate."""

    balance_loss: Tensor
    weights: Tensor  # Tokens × k. Zero where the expert has no room for the token.
    targets: Tensor  # Tokens × k experts. There, one past the last.
    demand: Tensor  # By expert, the tokens that chose it.


class TopKGate(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        k: int,
        capacity_factor: float,
        eval_capacity_factor: float,
        min_capacity: int,
        noisy_gate_policy: str | None,
        drop_tokens: bool,
        use_rts: bool,
        top2_2nd_expert_sampling: bool,
    ) -> None:
        super().__init__()
        self.wg, self.k = nn.Linear(hidden_size, num_experts, bias=False), k
        self.capacity_factor, self.eval_capacity_factor = capacity_factor, eval_capacity_factor
        self.min_capacity, self.drop_tokens, self.use_rts = min_capacity, drop_tokens, use_rts
        self.noisy_gate_policy = noisy_gate_policy
        self.top2_2nd_expert_sampling = top2_2nd_expert_sampling

    def forward(self, tokens: Tensor, used: Tensor | None) -> Routing:
        tokens = tokens.float()
        if self.training and self.noisy_gate_policy == "Jitter":
            tokens = tokens * _draw(Uniform, 1 - _JITTER, 1 + _JITTER, tokens)
        logits = nn.functional.linear(tokens, self.wg.weight.float())
        scores = logits.softmax(1)
        choices = self._choose(logits.detach(), scores.detach())
        chosen = torch.zeros_like(scores, dtype=torch.int64).scatter_(1, choices, 1)
        if used is not None and self.k == 1:
            chosen *= used.reshape(-1, 1).bool()
        is_kept = self._find_kept(choices, chosen, scores.detach())
        weights = scores.gather(1, choices) * is_kept
        if self.k > 1:
            weights = weights / weights.sum(1, keepdim=True).clamp(torch.finfo(weights.dtype).eps)
        # GShard balances only the first choices.
        counted = torch.zeros_like(chosen).scatter_(1, choices[:, :1], 1) if self.k == 2 else chosen
        shares = counted.float().mean(0) / (self.k if self.k > 2 else 1)
        loss = (scores.mean(0) * shares).sum() * len(shares)
        return Routing(loss, weights, choices.where(is_kept, len(shares)), chosen.sum(0))

    def _choose(self, logits: Tensor, scores: Tensor) -> Tensor:
        if self.k > 2:
            return scores.topk(self.k, 1).indices
        if self.k == 1:
            is_noisy = self.training and self.noisy_gate_policy == "RSample"
            return (logits + _draw(Gumbel, 0, 1, logits) if is_noisy else scores).argmax(1, True)
        if self.top2_2nd_expert_sampling:
            logits = logits + _draw(Gumbel, 0, 1, logits)
        first = scores.argmax(1, True)
        return torch.cat([first, logits.scatter(1, first, -torch.inf).argmax(1, True)], 1)

    def _find_kept(self, choices: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
        """A full expert keeps random tokens for k = 1, the earliest for 2, and else the best."""
        priorities = chosen * scores if self.k > 2 else chosen
        if self.k == 1 and self.use_rts:
            priorities = chosen * _draw(Uniform, 0, 1, scores)
        if not self.drop_tokens:
            return chosen.gather(1, choices).bool()
        capacity = self._capacity(*scores.shape)
        if self.k == 2:  # All first choices queue before any second one.
            queue = choices.T.reshape(-1, 1)
            places = chosen.new_zeros(len(queue), chosen.shape[1]).scatter_(1, queue, 1).cumsum(0)
            return capacity >= places.gather(1, queue).view(2, -1).T
        admitted = priorities.topk(min(capacity, len(scores)), 0).indices
        return (
            (chosen * torch.zeros_like(chosen).scatter_(0, admitted, 1)).gather(1, choices).bool()
        )

    def _capacity(self, tokens: int, experts: int) -> int:
        factor = self.k * (self.capacity_factor if self.training else self.eval_capacity_factor)
        # In fp32, as DeepSpeed has it. A double can round up to one token more.
        share = torch.tensor(factor, dtype=torch.float32, device="cpu") * (tokens / experts)
        return max(int(share.ceil()), self.min_capacity)


def _draw(kind: type[Uniform] | type[Gumbel], first: float, second: float, like: Tensor) -> Tensor:
    pair = like.new_tensor([first, second], dtype=torch.float32)
    return kind(pair[0], pair[1], validate_args=False).rsample(like.shape)
