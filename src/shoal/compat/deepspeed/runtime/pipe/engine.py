"""`PipelineEngine`, which reads a batch's micro-batches and gives them to Shoal's pipeline."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal._utils.torch_internals import tree_map, tree_map_only
from shoal._validation import require_choice, require_integer
from shoal.compat.deepspeed import checkpointing
from shoal.compat.deepspeed.config.keys import INTERVAL
from shoal.compat.deepspeed.runtime.dataloader import RepeatingLoader
from shoal.compat.deepspeed.runtime.engine import DeepSpeedEngine
from shoal.compat.deepspeed.runtime.pipe.module import PipelineError, PipelineModule
from shoal.data import seeds
from shoal.data.batches import to_device


class PipelineEngine(DeepSpeedEngine):
    """All ranks call `train_batch` and `eval_batch`. Only the first and last stages read data."""

    module: PipelineModule

    def __init__(self, module: PipelineModule, *others: Any) -> None:
        super().__init__(module, *others)
        self.grid = self.mpu = module.mpu()
        self.num_stages, self.stage_id = module.num_stages, module.stage_id
        self.is_pipe_parallel, self.is_data_parallel = self.num_stages > 1, self.dp_world_size > 1
        self.data_iterator: Iterator[Any] | None = None
        self.batch_fn: Callable[[Any], Any] | None = None
        self.agg_train_loss: Tensor | None = None
        self.agg_additional_losses: dict[str, Tensor] | None = None
        if interval := self._settings[INTERVAL]:
            module.set_checkpoint_interval(interval)

    @property
    def micro_batches(self) -> int:
        return self._batch.accumulation

    @micro_batches.setter
    def micro_batches(self, count: int) -> None:
        require_integer("micro_batches", count, least=1)
        self.set_train_batch_size(count * self._batch.micro * self.dp_world_size)

    @property
    def micro_batch_size(self) -> int:
        return self._batch.micro

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        """Takes a step, and returns the mean loss of all ranks."""
        if not torch.is_grad_enabled():
            raise PipelineError("train_batch() needs gradients. Use eval_batch() instead.")
        if data_iter is not None:
            self.set_dataiterator(data_iter)
        batches = self._read("train_batch()", self.data_iterator, self.micro_batches)
        weight = 1 / (len(batches) * self._averaged_ranks)

        def finish(outputs: Any, labels: Any) -> dict[str, Any]:
            others = self.module.get_additional_losses
            return {"loss": self._loss_of(outputs, labels), "weight": weight, "others": others()}

        self.module.train()
        self._driver.sync_zero_grad()
        with self._logs.timing("backward"):
            others = [each["others"] for each in self._run(batches, finish)]
        self._backward_calls = len(batches)
        stats = self._update({})
        self.agg_additional_losses = others[0] and self._average(others)
        loss = stats.loss * self._averaged_ranks / self.dp_world_size
        self.agg_train_loss = torch.tensor(loss, device=self.device)
        return self.agg_train_loss

    def eval_batch(
        self,
        data_iter: Iterator[Any] | None,
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
    ) -> Any:
        """Returns the loss or the outputs, and with `return_logits` the last micro-batch's outputs.

        Only the last stage has outputs, and only it has the loss without `bcast_loss`.
        """
        if reduce_output is not None:
            require_choice("reduce_output", reduce_output.lower(), ("avg",))
        count = self.micro_batches if num_micro_batches is None else num_micro_batches
        require_integer("num_micro_batches", count, least=1)
        batches = self._read("eval_batch()", data_iter, count)
        is_shared, kept, logits = compute_loss and bcast_loss, [], None

        def finish(outputs: Any, labels: Any) -> Any:
            nonlocal logits
            logits = outputs if return_logits else None
            kept.append(self._loss_of(outputs, labels) if compute_loss else outputs)
            return kept[-1] if is_shared else None

        self.module.eval()
        with torch.no_grad():
            shared = self._run(batches, finish)
        result: Any = (shared if is_shared else kept) or None
        if result and reduce_output:
            result = self._average(result)
            if is_shared and isinstance(result, Tensor):
                result = result.float()
                event = "Train/Samples/eval_loss", result.mean().item(), self.global_samples
                self.monitor.write_events([event])
        return (result, logits) if return_logits else result

    def get_additional_losses(self) -> dict[str, Tensor] | None:
        return self.agg_additional_losses

    def is_first_stage(self) -> bool:
        return self.grid.is_first_stage

    def is_last_stage(self) -> bool:
        return self.grid.is_last_stage

    def get_pipeline_parallel_rank(self) -> int:
        return self.stage_id

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        if self._reads_data:
            self.training_dataloader, self.data_iterator = loader, iter(loader)

    def set_dataiterator(self, iterator: Iterator[Any]) -> None:
        if self._reads_data:
            self.training_dataloader, self.data_iterator = None, iterator

    def set_batch_fn(self, fn: Callable[[Any], Any] | None) -> None:
        """It turns what the iterator yields into the inputs and the labels."""
        self.batch_fn = fn

    def reset_activation_shape(self) -> None:
        """Does nothing, as each micro-batch may have shapes of its own."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PipelineError("A pipeline runs only by train_batch() and eval_batch().")

    backward = step = forward

    def _own_part(self) -> nn.Module:
        own: nn.Module = self.module.stage_modules()[self.module.stage_id]
        return own

    def _saved_names(self) -> dict[str, str | None]:
        return self.module.tied_prefixes()

    def _set_training_data(self, dataset: Any) -> None:
        self.training_dataloader = RepeatingLoader(self.deepspeed_io(dataset, route="eval"))
        self.set_dataloader(self.training_dataloader)

    @property
    def _reads_data(self) -> bool:
        return self.is_first_stage() or self.is_last_stage()

    def _read(self, call: str, source: Iterator[Any] | None, count: int) -> list[tuple[Any, Any]]:
        """The inputs and labels that this stage needs. If one rank lacks them, all raise."""
        batches, failure = [], None
        try:
            for _ in range(count):
                batches.append(self._read_one(call, source) if self._reads_data else (None, None))
        except Exception as error:
            failure = error
        if self._driver.on_any_rank(call, failure is not None):
            with self._driver.on_all_ranks(call):
                if failure and not isinstance(failure, StopIteration):
                    raise failure
            raise StopIteration(f"{call} needs {count} micro-batches, and the data has run out.")
        return batches

    def _read_one(self, call: str, source: Iterator[Any] | None) -> tuple[Any, Any]:
        if not (hasattr(source, "__next__") or (source is None and self.batch_fn)):
            raise PipelineError(
                f"{call} needs an iterator on the first and last stages, not {source!r:.80}. Pass "
                "iter(loader), or give initialize() the training_data."
            )
        batch: Any = None if source is None else next(source)
        batch = self.batch_fn(batch) if self.batch_fn else batch
        if not isinstance(batch, tuple | list) or len(batch) < 1 + self.is_last_stage():
            raise PipelineError(
                f"A pipeline's micro-batch is a pair of inputs and labels, not {batch!r:.80}. "
                "Convert it with set_batch_fn()."
            )
        # A loader may reuse its tensors, a layer may edit them, and the labels may be the inputs.
        wanted = self.is_first_stage(), self.is_last_stage()
        inputs, labels = (_own_copy(batch[at]) if wanted[at] else None for at in range(2))
        return inputs, labels

    def _run(self, batches: list[tuple[Any, Any]], finish: Callable[[Any, Any], Any]) -> list[Any]:
        """As in DeepSpeed, each stage draws its random numbers from where its rank had got to."""
        states, ours = seeds.read_generators(), self._own_part()
        is_custom = self.module.activation_checkpoint_func is not checkpointing.checkpoint

        def compute(number: int) -> Any:
            nonlocal states
            inputs, labels = to_device(batches[number], self.device)
            if is_custom:  # A reentrant function gives no gradients unless an input needs one.
                inputs = tree_map_only(Tensor, _with_gradient, inputs)
            try:
                return finish(self._call_module(inputs), labels)
            finally:
                states = seeds.read_generators()

        def resume(*_: object) -> None:
            seeds.write_generators(states)

        with ours.register_forward_pre_hook(resume) if self.is_pipe_parallel else nullcontext():
            results = self._driver.engine.forward_backward(range(len(batches)), compute)
        resume()
        return results

    def _loss_of(self, outputs: Any, labels: Any) -> Any:
        return outputs if self.module.loss_fn is None else self.module.loss_fn(outputs, labels)

    def _average(self, results: list[Any]) -> Any:
        """Over the micro-batches and the replicas."""
        return tree_map(partial(_mean, self.grid.get_data_parallel_group()), *results)


def _mean(group: Any, *values: Tensor) -> Tensor:
    total = torch.stack(values).sum(0) / len(values)
    dist.all_reduce(total, group=group)
    return total / int(group.size())


def _own_copy(values: Any) -> Any:
    values = tuple(values) if isinstance(values, list) else values
    return tree_map_only(Tensor, lambda each: each.detach().clone(), values)


def _with_gradient(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point()).clone()
