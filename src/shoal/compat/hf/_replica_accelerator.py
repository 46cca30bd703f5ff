"""Makes Accelerate's loaders and collectives count replicas, whose ranks get the same samples."""

from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor

from shoal._utils.patching import patched
from shoal.compat.deepspeed.config.settings import Settings
from shoal.compat.hf._ddp_accelerator import DdpAccelerator
from shoal.config import Config
from shoal.errors import ConfigError


class ReplicaAccelerator(DdpAccelerator):
    settings: Settings | None
    _config: Config | None
    _rank_divisor = 1  # The replica size while a loader is being prepared.
    # The Trainer sets these two.
    unpadded: Any = None  # The loader in use, if its last batch may be short on some ranks.
    stage_group: Any = None  # Inside a pipeline's pass, the axis of the ranks that are there too.

    @property
    def replica_size(self) -> int:
        """The number of ranks that get the same samples."""
        if config := self._config:
            return config.tensor_parallel * config.sequence_parallel * config.pipeline_parallel
        return self.settings.replica_size if self.settings else 1

    @property
    def pipeline_size(self) -> int:
        config = self._config or self.settings
        return config.pipeline_parallel if config else 1

    @property
    def num_processes(self) -> int:
        return int(super().num_processes // self._rank_divisor)

    @property
    def process_index(self) -> int:
        rank = int(super().process_index)
        return rank if self._rank_divisor == 1 else self._replica_of(rank)

    @property
    def is_at_short_batch(self) -> bool:
        return bool(getattr(self.unpadded, "end_of_dataloader", False))

    def prepare_data_loader(self, *args: Any, **options: Any) -> Any:
        if self.replica_size > 1:
            self.dataloader_config.dispatch_batches = False  # It would split by rank, not replica.
        with patched(self, _rank_divisor=self.replica_size):
            return super().prepare_data_loader(*args, **options)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if self.replica_size > 1 and self.step_scheduler_with_optimizer:
            raise ConfigError(
                "Accelerate would step the scheduler once for each model-parallel rank. "
                "Leave it out of prepare(), and step it once for each update."
            )
        return super().prepare_scheduler(scheduler)

    def gather(self, tensor: Any) -> Any:
        if self.stage_group:
            return recursively_apply(self._gather_in_stage, tensor, error_on_other_type=True)
        self.synchronize()
        gather, is_uneven = super().gather, self.is_at_short_batch
        if self.replica_size == 1 and not is_uneven:
            return gather(tensor)

        def once_for_each_replica(rows: Tensor) -> Tensor:
            rows = torch.atleast_1d(rows)
            counts = [len(rows)] * self.num_processes
            if is_uneven:
                counts = gather(torch.tensor(counts[:1], device=rows.device)).tolist()
                rows = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
            parts = zip(gather(rows).tensor_split(self.num_processes), counts, strict=True)
            by_replica: dict[int, Tensor] = {}
            for rank, (part, count) in enumerate(parts):
                by_replica.setdefault(self._replica_of(rank), part[:count])
            return torch.cat(list(by_replica.values()))

        return recursively_apply(once_for_each_replica, tensor, error_on_other_type=True)

    def _gather_in_stage(self, rows: Tensor) -> Tensor:
        return torch.cat(self.stage_group.all_gather(torch.atleast_1d(rows))).to(rows.device)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        self.synchronize()
        return super().gather_for_metrics(input_data, use_gather_object)

    def pad_across_processes(self, *args: Any, **options: Any) -> Any:
        self.synchronize()
        return super().pad_across_processes(*args, **options)

    def reduce(self, *args: Any, **options: Any) -> Any:
        self.synchronize()
        return super().reduce(*args, **options)

    def wait_for_everyone(self) -> None:
        self.synchronize()
        super().wait_for_everyone()

    def synchronize(self) -> None:
        """Meets the other ranks' engines, before a collective that is not theirs."""
        raise NotImplementedError

    def _replica_of(self, rank: int) -> int:
        """As in the engine's mesh, which a loader may be prepared before."""
        in_stage = rank % (super().num_processes // self.pipeline_size)
        return int(in_stage // (self.replica_size // self.pipeline_size))
