"""Strategies for Lightning's `Trainer` and `Fabric`. Importing this registers both as "shoal"."""

from lightning.fabric.strategies import STRATEGY_REGISTRY
from lightning.pytorch.strategies import StrategyRegistry

from shoal.compat.lightning._strategies import FabricStrategy, ShoalStrategy

__all__ = ["FabricStrategy", "ShoalStrategy"]

_DESCRIPTION = "Data parallelism with Shoal, which shards gradients and optimizer state"
StrategyRegistry.register("shoal", ShoalStrategy, _DESCRIPTION, override=True)
STRATEGY_REGISTRY.register("shoal", FabricStrategy, _DESCRIPTION, override=True)
