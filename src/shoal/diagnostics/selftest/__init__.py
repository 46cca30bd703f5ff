"""`shoal selftest`: checks collectives, training and checkpoints, and writes a report.

Each rank is a *supervisor*, which runs the checks in a *worker* process and restarts it if it
crashes or hangs. `launcher.py` and `report.py` import no torch, so they can report a broken one.
"""
