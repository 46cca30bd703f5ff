"""Data loading: splits each global batch among the data-parallel ranks, and resumes a run.

The sample order does not depend on the number of ranks. Start at batches.py. It may import
`sharding` and the layers below that.
"""
