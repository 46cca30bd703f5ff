"""The base of `TrainerMixin`'s parts: the attributes of `Trainer` that they use."""

from typing import Any

from shoal.compat.driver import Driver, drivers_of
from shoal.compat.hf._accelerator import Accelerator


class MixinBase:
    args: Any
    model: Any
    state: Any
    accelerator: Accelerator
    optimizer: Any
    lr_scheduler: Any
    train_dataset: Any

    @property
    def _stock(self) -> Any:
        """`super()` past all of the mixin's parts: the Transformers class, or a subclass of it."""
        return super()

    @property
    def _driver(self) -> Driver | None:
        return next(iter(drivers_of(self.model.parameters())), None)
