"""Model parallelism: `tensor.py`, `sequence.py`, `experts.py` and `pipeline/`.

Each records its changes in a `ModelPatch`, and `ParallelModel` applies them. A rank's part of a
parameter is its *slice*, which ZeRO may then shard. This folder may import `sharding` and below,
and `data`.
"""
