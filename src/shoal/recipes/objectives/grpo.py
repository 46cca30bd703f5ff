"""Group relative policy optimisation (Shao et al., 2024).

Each prompt gets a group of completions, and those with more reward than its mean are made likelier.
The loss is a mean over all of a step's generated tokens, as in DAPO (Yu et al., 2025). Completions
are used for one step only, so the ratio to the policy that sampled them is 1, and is never clipped.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch

from shoal.recipes.objectives.objective import Loss, MicroBatches, Objective
from shoal.recipes.objectives.per_token import log_probabilities
from shoal.recipes.objectives.rewards import Rewards
from shoal.recipes.objectives.rollouts import roll_out


class Grpo(Objective):
    metrics = ("reward", "completion_length")

    @cached_property
    def _rewards(self) -> Rewards:
        return Rewards(self.recipe.rewards, self.tokenizer)

    def prepare(self, micro_batches: MicroBatches) -> Iterator[Any]:
        recipe, device = self.recipe, self.engine.device
        for rollouts in roll_out(self.engine, self.model, micro_batches, recipe):
            rewards = self._share(torch.tensor(self._rewards.score(rollouts), device=device))
            groups = rewards.view(-1, recipe.group_size)
            advantages = (groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-4)
            # Rounding can leave equal rewards off their mean, and the division would enlarge that.
            advantages *= (groups != groups[:, :1]).any(1, True)

            sequences = [each.after(each.sample.sequences[0]) for each in rollouts]
            lengths = torch.tensor([len(each.completion) for each in rollouts], device=device)
            reference = None
            if self.frozen:
                logits = self.frozen.logits(sequences)
                reference = log_probabilities(logits, sequences, recipe.temperature)
                del logits
            metrics = {"reward": rewards, "completion_length": lengths}
            yield sequences, advantages.flatten().repeat_interleave(lengths), reference, metrics

    def loss(self, prepared: Any) -> Loss:
        (sequences, advantages, reference, metrics), recipe = prepared, self.recipe
        own = log_probabilities(self.packer.logits(sequences), sequences, recipe.temperature)
        losses = -advantages * (own - own.detach()).exp()
        if reference is not None:  # Schulman's estimate of the KL divergence.
            losses = losses + recipe.beta * ((reference - own).expm1() - (reference - own))
        return Loss(losses.mean(), len(losses), sum(map(len, sequences)), metrics)

    def held_out_loss(self, means: Mapping[str, float]) -> float:
        """The loss itself is near 0 for any model."""
        return -means["reward"]

    def _share(self, rewards: torch.Tensor) -> torch.Tensor:
        """The ranks of a replica need the same rewards, and a function may give each another."""
        names = self.engine.mesh.mesh_dim_names if self.recipe.replica_size > 1 else ()
        for axis in (name for name in names or () if name != "data"):
            group = self.engine.mesh[axis].get_group()
            torch.distributed.broadcast(rewards, group=group, group_src=0)
        return rewards
