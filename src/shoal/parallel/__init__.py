"""Model parallelism: tensor (`tensor.py`), sequence (`sequence.py`) and expert (`experts.py`).

Each records its changes in a `ModelPatch`, and `ParallelModel` applies them. A rank's part of a
parameter is its *slice*, which ZeRO may then shard. This folder may import `sharding` and below,
and `data`.
"""
