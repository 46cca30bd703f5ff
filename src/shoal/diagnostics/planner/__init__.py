"""The planner, which estimates the memory and time of layouts, and ranks those that fit.

`dry_run.py` counts what a block does, and `model.py` what each rank has of the model. With a
`cluster.py`, which `machine.py` can measure, `memory.py` and `timing.py` estimate a `candidate.py`.
`search.py` ranks the candidates, and `report.py` is the text of `shoal plan`.
"""
