"""Weights a Trainer's losses, so that a step equals that of one process on the global batch.

Transformers divides by the global batch's label count only in models that accept that count, and
multiplies by the world size in all. Here the model and any subclass see each micro-batch as if it
were the whole batch. Its loss is weighted by its own divisor, and the step is divided by their sum.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.trainer_pt_utils import find_batch_size

from shoal._utils.patching import patched
from shoal.comm.control.values import exact_sum
from shoal.compat.hf._accumulation import Accumulation
from shoal.compat.hf._base import MixinBase
from shoal.compat.hf._last_batch import Evaluation, stop_padding, without_repeats
from shoal.engine.loss_terms import Reduction, find_terms
from shoal.engine.loss_weights import Weight, find_divisor, infer_weight
from shoal.errors import ConfigError, ShoalError
from shoal.sharding.grads.order import MicroBatch


class LossMixin(MixinBase):
    compute_loss_func: Any
    training_step: Callable[..., Tensor]
    prediction_step: Callable[..., Any]
    gather_function: Callable[[Any], Any]

    def _inner_training_loop(self, *args: Any, **options: Any) -> Any:
        is_stateful = self._scales_itself() or self._overrides("_prepare_inputs")
        if is_stateful and self.accelerator.pipeline_size > 1:
            raise ConfigError(
                f"{type(self).__name__} prepares or scales its micro-batches itself, one after "
                "another, and a pipeline runs several at once. Drop pipeline_parallel."
            )
        if self._scales_itself():
            return self._stock._inner_training_loop(*args, **options)
        # Set on the instance, it also wraps a subclass's `training_step`.
        step = partial(self._take_step, self.training_step, Accumulation(self))
        with patched(self, training_step=step):
            return self._stock._inner_training_loop(*args, **options)

    def _run_epoch(self, *args: Any, train_dataloader: Any, **options: Any) -> Any:
        with self._without_padding(train_dataloader):
            return self._stock._run_epoch(*args, train_dataloader=train_dataloader, **options)

    def get_resumed_dataloader(self, *args: Any, **options: Any) -> Any:
        loader = self._stock.get_resumed_dataloader(*args, **options)
        if self.accelerator.unpadded is not None:
            self.accelerator.unpadded = loader
        return loader

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        across = self.args.average_tokens_across_devices and self._scales_itself()
        hooks = Evaluation(self.accelerator, self.prediction_step, self.gather_function)
        with (
            self._without_padding(dataloader),
            patched(self.args, average_tokens_across_devices=across),
            patched(self, prediction_step=hooks.prediction_step),
            patched(self, gather_function=hooks.gather_function),
        ):
            return self._stock.evaluation_loop(dataloader, *args, **options)

    def _get_num_items_in_batch(self, *args: Any, **options: Any) -> Any:
        count = self._stock._get_num_items_in_batch(*args, **options)
        # The stock code divides by the replica size, but our `gather` counts each replica once.
        return count if count is None else count * self.accelerator.replica_size

    def _take_step(
        self,
        training_step: Callable[..., Tensor],
        accumulation: Accumulation,
        model: Any,
        inputs: Any,
        num_items_in_batch: Any = None,
    ) -> Tensor:
        """Returns the whole step's loss with its last micro-batch, and 0 with the others."""
        accelerator, counted = self.accelerator, inputs
        if accelerator.sync_gradients and accelerator.is_at_short_batch:
            counted = without_repeats(accelerator.unpadded, inputs)
        run = partial(self._run_weighted, partial(training_step, model), counted is not None)
        terms = accumulation.add(run, inputs if counted is None else counted)
        step_loss = self._divide_step(terms) if accelerator.sync_gradients else 0.0
        return torch.tensor(step_loss, device=self.args.device)

    def _run_weighted(
        self, step: Callable[..., Tensor], counts: bool, inputs: Any
    ) -> tuple[Weight | None, float]:
        accelerator, weight = self.accelerator, None if counts else Weight(0.0)
        if weight is None and self._is_scaled is False:
            weight = Weight(_count_samples(inputs))

        def loss_weight(loss: Tensor) -> float:
            nonlocal weight  # Later backward calls on a micro-batch reuse the first one's weight.
            weight = weight or _infer_weight(loss, inputs, labels)
            return weight.value

        with (
            patched(self.args, gradient_accumulation_steps=1, average_tokens_across_devices=False),
            patched(self, current_gradient_accumulation_steps=1, loss_is_scaled_for_ga=True),
            patched(accelerator, loss_weight=loss_weight),
        ):
            labels = self._get_num_items_in_batch([inputs], self.args.device)
            # A model knows best which of its labels count, but a script may rely on the number.
            is_custom = self.compute_loss_func or self._overrides("compute_loss", "training_step")
            loss = step(inputs, labels if is_custom else None)
        return weight, loss.item()

    def _divide_step(self, local: list[tuple[Weight | None, float]]) -> float:
        """`local` has the weight and loss of each micro-batch. Returns the step's loss."""
        drivers, weighted = self.accelerator.drivers, [each for each in local if each[0]]
        terms = [(Weight(*weight), loss) for weight, loss in drivers[0].gather_replicas(weighted)]
        try:
            divisor = find_divisor([weight for weight, _ in terms])
        except ShoalError as error:
            raise ShoalError(
                "The micro-batches' losses cannot be combined into the whole batch's, as their "
                "terms are over different or unknown counts. To average them by their samples, set "
                "trainer.loss_is_scaled_for_ga = False before train()."
            ) from error
        for driver in drivers:
            driver.divide_gradient(divisor)
        return exact_sum(weight.value * loss for weight, loss in terms if weight.value) / divisor

    @contextmanager
    def _without_padding(self, loader: Any) -> Iterator[None]:
        if unpadded := not self._scales_itself():
            stop_padding(loader)
        with patched(self.accelerator, unpadded=loader if unpadded else None):
            yield

    @property
    def _is_scaled(self) -> bool | None:
        return getattr(self, "loss_is_scaled_for_ga", None)  # Trainer has it from 5.19.

    def _scales_itself(self) -> bool:
        """Whether a subclass scales the loss for the global batch itself."""
        return bool(self._is_scaled) or self._overrides("get_batch_samples")

    def _overrides(self, *names: str) -> bool:
        return any(getattr(type(self), n) is not getattr(transformers.Trainer, n) for n in names)


def _infer_weight(loss: Tensor, inputs: Any, labels: Any) -> Weight:
    """`labels` is the Trainer's label count, if it assumes that the loss is a mean over labels."""
    samples = _count_samples(inputs)
    if any(term.reduction is Reduction.OPAQUE for term in find_terms(loss)):
        given = inputs.get("labels") if isinstance(inputs, Mapping) else None
        if labels is None and isinstance(given, Tensor):
            labels = given.ne(-100).sum()
        return Weight(float(samples if labels is None else labels))
    weight = infer_weight(loss, MicroBatch(0, samples, inputs), None).read()._replace(is_count=True)
    # Some losses divide by 1 where there is no label.
    return Weight(0.0) if weight.value == 1 and labels == 0 else weight


def _count_samples(inputs: Any) -> int:
    return find_batch_size(inputs) or 1
