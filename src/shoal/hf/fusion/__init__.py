"""Gives a model's layers a `forward` that uses the fused operators of `shoal.kernels`.

Layers are recognised by what they do, in one of two ways:

- A small layer is *probed*: a copy with random weights must agree with the operator's formula, in
  values and gradients (`probes.py`). So are linear layers, norms and experts replaced whole.
- A larger one keeps its own code, in which single expressions are *rewritten* (`rewriting.py`).
  Each then calls a method that either runs a kernel or evaluates the original expression. So are
  MLPs, attention, blocks and the head fused, and whatever else they do stays as it is.

`fusion.py` tries each kind on each module, and keeps the reasons for the profile.
"""
