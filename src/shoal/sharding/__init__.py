"""ZeRO: where a model's weights and gradients are stored, and how they move between ranks.

`sharded_model.py` is the entry point. It scans a model into a *layout* (`layout/`), and stores that
under one of two *placements* (`placement.py`): `shared/` or `partitioned/`. A new reader can start
with Note [One stage-3 step] in `partitioned/__init__.py`.

This folder may import `hf`, `optim`, `comm`, `system`, `_utils` and the modules below those.
"""
