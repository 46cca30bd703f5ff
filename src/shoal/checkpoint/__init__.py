"""Saves an engine's state, and loads it under any layout. It may import `parallel` and below.

A checkpoint is the folder of one step, inside the *root* folder that a run saves in. `format/` has
its files and commit protocol, and `foreign/` reads other tools' checkpoints. `readers.py` opens
either kind for `load/`, `export/` and `inspection.py`. `save/` writes one.
"""
