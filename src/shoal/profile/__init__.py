"""The profiler behind `Engine.profile`: time, FLOPs and memory, by rank, phase and module.

`recorder.py` runs it, and `results.py` holds what it returns. May import `sharding` and below.
"""
