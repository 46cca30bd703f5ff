"""What `shoal train` minimises. Each objective is a module over `Engine`, to read and to copy.

`sft.py`, `dpo.py`, `grpo.py` and `distill.py` each give the losses of a step's micro-batches, as
`objective.py` defines. The other modules are what they share.
"""
