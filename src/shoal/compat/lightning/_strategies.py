"""Lightning's DDP strategies, with Shoal's `DistributedDataParallel` and process group."""

import os
from typing import Any

import torch.distributed as dist
from lightning import fabric, pytorch
from torch import nn

from shoal.comm.control import bootstrap
from shoal.compat.torch import _ddp
from shoal.config import Config


class ShoalStrategy(pytorch.strategies.DDPStrategy):  # type: ignore[misc]
    """For `Trainer`. It takes the arguments of `DDPStrategy`, and `config`, a `shoal.Config`."""

    strategy_name = "shoal"

    def __init__(self, *args: Any, config: Config | None = None, **options: Any) -> None:
        super().__init__(*args, config=config, **options)

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        _join_job(self)
        super().setup_distributed()

    def _setup_model(self, model: nn.Module) -> nn.Module:
        devices = self.determine_ddp_device_ids()
        return _ddp.DistributedDataParallel(model, devices, **self._ddp_kwargs)

    def _register_ddp_hooks(self) -> None:
        if self._ddp_comm_hook:
            self.model.register_comm_hook(self._ddp_comm_state, self._ddp_comm_hook)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """Only rank 0 writes the checkpoint."""
        return super().optimizer_state(optimizer) if self.is_global_zero else {}

    def teardown(self) -> None:
        _ddp.release(self.model)
        super().teardown()


class FabricStrategy(fabric.strategies.DDPStrategy):  # type: ignore[misc]
    """For `Fabric`, likewise."""

    def __init__(self, *args: Any, config: Config | None = None, **options: Any) -> None:
        super().__init__(*args, config=config, **options)

    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        _join_job(self)
        super()._setup_distributed()

    def setup_module(self, module: nn.Module) -> nn.Module:
        devices = self._determine_ddp_device_ids()
        return _ddp.DistributedDataParallel(module, devices, **self._ddp_kwargs)


def _join_job(strategy: Any) -> None:
    """Lightning would serve a store with no secret, and on the CPU would use Gloo."""
    cluster = strategy.cluster_environment
    if not (dist.is_initialized() or strategy.process_group_backend):
        os.environ.update(
            MASTER_ADDR=cluster.main_address,
            MASTER_PORT=str(cluster.main_port),
            RANK=str(cluster.global_rank()),
            WORLD_SIZE=str(cluster.world_size()),
        )
        bootstrap.join(strategy._timeout.total_seconds())
