"""DeepSpeed's optimizers."""

from shoal.compat.deepspeed._missing import explain_others
from shoal.compat.deepspeed.ops import adam, lamb, lion

__all__ = ["adam", "lamb", "lion"]

explain_others(globals())
