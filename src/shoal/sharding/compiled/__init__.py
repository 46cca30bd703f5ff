"""`Config(compile=True)`: compiled blocks, and the schedule that keeps them within a memory budget.

Each block is compiled by itself (`blocks.py`), and its graph knows nothing of sharding. So blocks
of one kind share a graph, and the kernels are the same in every stage and under every schedule.
Between the blocks, the placement gathers and reduces as it does without compiling.

The first step *evicts* the activations of every block: it recomputes them (`graphs.py`) or offloads
them, and measures their size. From that, `planner.py` makes the schedule of the steps that follow.
"""
