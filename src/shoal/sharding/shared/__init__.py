"""The shared placement: CPU ranks on one host map one copy of the weights and gradient sums.

Nothing is all-gathered, so forward and backward contain no collective, and ranks may run different
code. A rank adds each gradient to the shared sum (`reducer.py`), and updates its shard in place
(`weights.py`). This folder and `partitioned` do not import each other.
"""
