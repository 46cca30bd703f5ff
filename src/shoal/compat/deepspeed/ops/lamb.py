"""LAMB, under DeepSpeed's name."""

from shoal.compat.deepspeed._missing import explain_others
from shoal.optim.algorithms import Lamb

FusedLamb = Lamb

explain_others(globals())
