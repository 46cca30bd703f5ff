"""Saves an engine's state, and loads it under any layout.

- A *save* is the folder of one step. It has a *draft* until its manifest *commits* it.
- A *snapshot* is what a save holds, in any format, with its tensors still on disk.
- A *stored* tensor is made of *pieces*, and each piece lies in one *array* in a file.
"""
