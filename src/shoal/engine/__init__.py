"""`Engine`, the phases of a step, and what each backward call weighs.

It ties together all the packages below it. Adapters and commands sit above.
"""

from shoal.checkpoint.load.loader import Loaded
from shoal.engine.engine import Engine, backward
from shoal.engine.step import StepStats
from shoal.profile.results import Profile

__all__ = ["Engine", "Loaded", "Profile", "StepStats", "backward"]
