"""The launcher: starts, monitors and restarts a host's ranks under torchrun's elastic agent.

It knows nothing of the program that they run, and imports only `comm`, `system` and `_utils`.
"""
