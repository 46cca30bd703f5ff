"""The ranks' part of `--survive`: they go on without a rank that is lost, with the same bits.

Note [Surviving a loss]
-----------------------
A step is *committed* at the end of the loop over its micro-batches: its gradient is then reduced,
and as safe as the state is. Until then a loss repeats micro-batches, which only that loop can do.
From then on the step is finished. So the script never sees a step twice.

Each collective call ends in a barrier. If any rank that is left has passed it, the call counts as
made, as all had their result by then. Otherwise the ranks *reconfigure*, and make it again. To
reconfigure is to form the groups of the next view, and to shard each model anew from the *holdings*
of the ranks that are left (`checkpoint/save/holding.py`).

- `engine.py` has the public calls, and `joining.py` those of a rank before its `admission.py` and
  `trial.py`.
- `survivor.py` makes a call until it counts. In between come `reconfiguration.py`, and for each
  engine `resharding.py`.
- `loops.py` and `batches.py` deal, repeat and commit micro-batches, and `progress.py` keeps the
  finished ones. `forwards.py` repeats a pass, and `evaluation.py` a lost rank's evaluation.
- `redundancy.py` keeps holdings safe, in shared memory (`shared_state.py`) or `mirrors.py`.
- `transfer.py` reads the holdings of other ranks, and `run_state.py` has all that is not sharded.
- `rescue.py` saves a checkpoint from holdings in a `destination.py`, if the job cannot go on.
- `for_recipes.py` is what `shoal train` uses of all that.
"""
