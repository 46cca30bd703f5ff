"""DeepSpeed's optimizers."""

from shoal.compat.deepspeed.ops import adam, lamb, lion

__all__ = ["adam", "lamb", "lion"]
