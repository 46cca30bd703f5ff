"""Saves and resumes a Trainer's checkpoints, which hold an engine checkpoint in a subfolder."""

from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_utils import has_length

from shoal._utils.formatting import describe_names
from shoal.checkpoint.load.model_match import LoadOptions
from shoal.compat.hf._base import MixinBase
from shoal.errors import CheckpointError
from shoal.hf.stored_weights import StoredWeights

_FOLDER = "shoal"  # Within a checkpoint.
_LEASE = "_shoal"  # Within the output folder. What begins with _ is not pushed to the Hub.
_BATCH_CHANGED = (
    "so samples would be repeated or skipped. Keep the batch over all ranks as it was, by "
    "gradient_accumulation_steps, or pass ignore_data_skip=True to begin the epoch again."
)


class CheckpointMixin(MixinBase):
    _stock_checkpoint: str | None = None  # The stock Trainer's, while it is being resumed.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        try:
            self._stock.save_model(output_dir, _internal_call)
        finally:
            if (driver := self._driver) and driver.shards_weights:
                driver.synchronize()

    def _prepare_for_training(self, *args: Any, **options: Any) -> Any:
        prepared = self._stock._prepare_for_training(*args, **options)
        if self.args.save_strategy != "no":
            self._lease_output()
        return prepared

    def _save_checkpoint(self, *args: Any, **options: Any) -> None:
        self._lease_output()
        self._stock._save_checkpoint(*args, **options)

    def _lease_output(self) -> None:
        """Another job would replace this one's checkpoints, or rotate them away."""
        assert self._driver
        folder = self._stock._get_output_dir(vars(self).get("_trial"))
        self._driver.lease(Path(folder, _LEASE), "train()")

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if state_dict is None and (driver := self._driver):
            state_dict = driver.unsliced_weights(with_frozen=not self._is_peft())
            if state_dict is None and self.args.should_save and driver.shards_weights:
                state_dict = driver.weights(with_frozen=not self._is_peft())
        self._stock._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self._driver
        extra = {"batch size": self._stock.get_total_train_batch_size(self.args)}
        self._driver.save(Path(output_dir, _FOLDER), extra, with_frozen=not self._is_peft())
        if self.args.should_save:
            torch.save(_RaisesOnLoad(), Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not _find_state(resume_from_checkpoint):
            if not Path(resume_from_checkpoint, OPTIMIZER_NAME).is_file():
                raise CheckpointError(
                    f"{resume_from_checkpoint} has no optimizer state, so it cannot be resumed. "
                    "Resume from a checkpoint-N that was saved without save_only_model, or "
                    "start a new run from the weights with from_pretrained()."
                )
            self._stock_checkpoint = self._weights_folder = resume_from_checkpoint
            if driver := self._driver:  # An earlier run's. A new one will shard what is loaded.
                driver.synchronize()
                driver.close()
                self.optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
            self._stock._load_from_checkpoint(resume_from_checkpoint, model)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """The stock Trainer skips the tensors that save_pretrained renamed, as it does experts."""
        if not (load_result.missing_keys and load_result.unexpected_keys):
            self._stock._issue_warnings_after_load(load_result)
            return
        stored = StoredWeights(self._weights_folder, self.model)
        if absent := stored.absent():
            raise CheckpointError(
                f"{self._weights_folder} has no tensor for {describe_names(absent)}. Build the "
                "model as the run that saved it did."
            )
        with torch.no_grad():
            for tensor, values in stored.found.items():
                tensor.copy_(values.read())

    def _load_stock_optimizer(self) -> None:
        """Loads a stock checkpoint's optimizer state, before the engine shards it."""
        folder, self._stock_checkpoint = self._stock_checkpoint, None
        if folder:
            state = torch.load(Path(folder, OPTIMIZER_NAME), "cpu", weights_only=True)
            self.optimizer.load_state_dict(state)
            self._loaded_groups = [dict(group) for group in self.optimizer.param_groups]

    def _init_training_state(
        self, max_steps: int, steps_in_epoch: int, epochs: int, checkpoint: Any, trial: Any
    ) -> Any:
        arguments = max_steps, steps_in_epoch, epochs, checkpoint, trial
        position = self._stock._init_training_state(*arguments)
        # Foreign checkpoints do not record the batch size, but their epoch reveals a change.
        is_foreign = checkpoint and not Path(checkpoint, _FOLDER).is_dir()
        if is_foreign and has_length(self.train_dataset) and not self.args.ignore_data_skip:
            step, epoch = self.state.global_step, self.state.epoch or 0
            if abs(epoch * steps_in_epoch - step) >= 1:
                raise CheckpointError(
                    f"Step {step} was at epoch {epoch:.3g}, and with this batch and dataset it is "
                    f"at epoch {step / steps_in_epoch:.3g}, {_BATCH_CHANGED}"
                )
        # The stock loop looks at max_steps only after a step, so a finished run would take another.
        return (epochs, 0) if self.state.global_step >= max_steps else position

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        schedule, folder = Path(checkpoint, SCHEDULER_NAME), _find_state(checkpoint)
        if schedule.is_file():
            self.lr_scheduler.load_state_dict(torch.load(schedule, "cpu", weights_only=True))
        if not folder:  # Making the scheduler has reset the rates.
            groups = vars(self).pop("_loaded_groups", ())
            for group, loaded in zip(self.optimizer.param_groups, groups, strict=False):
                group.update(loaded)
            return
        assert self._driver
        # DeepSpeed keeps the config's scheduler to itself, and omits a PEFT model's base.
        is_foreign = folder.name != _FOLDER
        scheduler = self.lr_scheduler if is_foreign and not schedule.is_file() else None
        request = LoadOptions(may_lack_frozen=is_foreign and self._is_peft())
        if not (loaded := self._driver.load(folder, request, scheduler)):
            raise CheckpointError(f"The checkpoint in {folder} is incomplete. Use an earlier one.")
        size = self._stock.get_total_train_batch_size(self.args)
        if not is_foreign and loaded.extra["batch size"] != size and not self.args.ignore_data_skip:
            raise CheckpointError(
                f"The batch has gone from {loaded.extra['batch size']} to {size}, {_BATCH_CHANGED}"
            )

    def _load_best_model(self) -> None:
        assert self._driver
        self._weights_folder = self.state.best_model_checkpoint
        folder = _find_state(self._weights_folder)
        if not folder or not self._driver.load(folder, LoadOptions(weights_only=True)):
            with self._driver.editing():
                self._stock._load_best_model()

    def _is_peft(self) -> bool:
        return hasattr(type(self.model), "get_base_model")


class _RaisesOnLoad:
    """Without an optimizer.pt, the stock Trainer would resume with a new optimizer.

    Unpickling this raises with the message, since even a `weights_only` load may call torch.device.
    """

    def __reduce__(self) -> Any:
        return torch.device, (
            f"The optimizer's state is in the folder {_FOLDER}/ of this checkpoint. Resume with "
            "shoal.compat.hf.Trainer, or start a new run from the weights with from_pretrained().",
        )


def _find_state(checkpoint: str) -> Path | None:
    """The folder that an engine can load, if Shoal or DeepSpeed made this checkpoint."""
    if (ours := Path(checkpoint, _FOLDER)).is_dir():
        return ours
    return next(Path(checkpoint).glob("global_step*"), None)
