"""What the parts of `TrainerMixin` use of the Trainer that they are mixed into."""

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
        """The classes that come after the mixin."""
        return super()

    @property
    def _driver(self) -> Driver | None:
        return next(iter(drivers_of(self.model.parameters())), None)
