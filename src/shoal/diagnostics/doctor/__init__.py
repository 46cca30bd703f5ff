"""`shoal doctor`: checks that an environment's torch and CUDA libraries are compatible.

It reads their files and never loads them. Torch may be what is broken, so this folder imports only
`system`, `_utils` and `errors`. `runner.py` runs the checks of the three `*_checks.py` modules.
"""
