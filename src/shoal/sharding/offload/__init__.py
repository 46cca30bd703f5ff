"""Two ways to keep an optimizer in host memory from stalling the device.

`speculation.py` is exact, and `zenflow.py` is not. Each takes a step's shards, updates some, and
leaves the others to the usual update. Both work on the thread that receives the gradients.
"""
