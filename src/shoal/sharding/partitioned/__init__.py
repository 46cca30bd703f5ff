"""The partitioned placement: ZeRO stages 0 to 3, for ranks that cannot share memory.

Note [One stage-3 step]
-----------------------
`layout/buckets.py` defines unit, bucket and shard. `stage_plan.py` says what a rank stores, and
`bucket_weights.py` stores it: in stage 3, only the rank's shard of each bucket. To *unshard* a unit
is to all-gather its buckets and point its parameters into the result. To *reshard* it is to point
them at placeholders again. `placement.py` connects the files below.

Forward, for each block k:
1. `forward_hooks.py` reports that the block begins, and `sharded_weights.py` unshards its unit.
2. The buffers come from `unit_cache.py`, which also prefetches: it starts the all-gather of block
   k + 1, and requests that of k + 2. `schedule.py` says if it goes further, and what it keeps.
3. Requests go to `coordinator.py`. All ranks run the union of all requests in one order, so their
   collectives match even if they run different blocks. `replay.py` spares them most exchanges.
4. The block runs. `params/saved_tensors.py` makes autograd save a reference to each weight, and not
   the gathered buffer. When the block returns, `sharded_weights.py` reshards its unit.

Backward, for each block in reverse:
5. When autograd unpacks a reference, `unit_cache.py` all-gathers the unit again, and prefetches the
   blocks before it. The parameters themselves stay resharded.
6. `grads/capture.py` takes each finished gradient from autograd, and `bucket_reducer.py` scales and
   upcasts it into its bucket's send buffer. A complete bucket goes to the coordinator.
7. `scatter_reducers.py` reduce-scatters the bucket, and each rank accumulates its shard. If results
   must be deterministic, `ordered_reducer.py` uses an all-to-all and adds in micro-step order.

The optimizer step, which `engine/step.py` runs:
8. The coordinator drains the outstanding collectives. Under hybrid sharding or expert parallelism,
   `finish_reduction` then reduces the sums across those groups (`levels.py`).
9. The optimizer updates this rank's shard of the master weights, and from it that of the weights.
10. `end_step` drops the gathered buffers, so the next forward pass all-gathers the new weights.
    It also all-reduces their checksums, by which `gathered_copies.py` finds edits.

Inside a graph of `torch.compile`, the operators of `graph_ops.py` take the place of 1 and 4.

Stages 0 to 2 skip 1 to 5, because each rank has the full weights (`replicated_weights.py`). Stages
1 and 2 all-gather them in `end_step` instead.
"""
