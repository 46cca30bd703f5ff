"""LAMB, under DeepSpeed's name."""

from shoal.optim.algorithms import Lamb

FusedLamb = Lamb
