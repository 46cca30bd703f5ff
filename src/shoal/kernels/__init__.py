"""Fused operators for transformer layers. They know nothing of modules or models.

- `reference.py` says in plain PyTorch what each operator computes.
- `ops.py` defines the kernels as `torch.ops.shoal.*`. It checks shapes and allocates results, and
  `cpu.py` or `triton/` fills them.
- `linear.py`, `layers.py`, `experts.py` and `cross_entropy.py` have the autograd functions.
- `recomputation.py` lets them make a result again in backward, and not keep it.
- `self_check.py` tries a GPU's kernels against the formulas.
- `graph.py` records a sequence of operators, to replay it without Python.

To add an operator, give it a formula, a definition, both backends and a case in `tests/kernels/`.
It may import `optim` and below.
"""
