"""Adapters that give the engine the interfaces of other libraries. `adopt.py` puts them in place.

They hold no training logic. They may import `engine` and the layers below it.
"""
