"""The control plane: how the ranks' engines exchange small values and detect failures.

It may import the rest of `comm`, except `mesh` and `flat_collectives`.
"""
