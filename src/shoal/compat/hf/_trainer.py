"""A `Trainer` whose accelerator is Shoal's, and whose checkpoints are the engine's."""

import copy
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from shoal.checkpoint.matching import Request
from shoal.compat.config import building
from shoal.compat.config.batch import TRIAD, resolve_batch
from shoal.compat.config.settings import Settings
from shoal.compat.driver import Driver, drivers_of
from shoal.compat.hf._accelerator import Accelerator
from shoal.errors import CheckpointError, ConfigError

_FOLDER = "shoal"  # Within a checkpoint.
_PARAMETERS = "optimizer.params"


class TrainerMixin:
    """Put it before any `Trainer`, as in `class Mine(TrainerMixin, SFTTrainer)`.

    `shoal_config` is a `shoal.Config`, or a DeepSpeed config as a dict or a path. The default is
    the arguments' `deepspeed`.
    """

    args: Any
    model: Any
    state: Any
    accelerator: Accelerator
    optimizer: Any
    lr_scheduler: Any

    def __init__(self, *args: Any, shoal_config: Any = None, **options: Any) -> None:
        self._shoal_config, self._plain_checkpoint = shoal_config, None
        super().__init__(*args, **options)

    @property
    def _stock(self) -> Any:
        return super()

    def create_accelerator_and_postprocess(self) -> None:
        if self._shoal_config is not None and self.args.deepspeed:
            raise ConfigError("Give shoal_config or the arguments' deepspeed, not both.")
        if self.args.n_gpu > 1:
            raise ConfigError(
                "Each GPU needs a rank of its own. Start the script with `shoal run`."
            )
        if self.args.bf16_full_eval or self.args.fp16_full_eval:
            raise ConfigError(
                "bf16_full_eval and fp16_full_eval cast weights that the engine has. Use bf16 or "
                "fp16, or evaluate with another Trainer after release_model()."
            )
        self._stock.create_accelerator_and_postprocess()
        # Trainer names the class that it makes, and has already set this one up in its own way.
        self.accelerator.__class__ = Accelerator
        config = self.args.deepspeed if self._shoal_config is None else self._shoal_config
        self.accelerator.take_over(config, self.args.ddp_timeout)
        if settings := self.accelerator.settings:
            _fill_from_arguments(settings, self.args)

    def create_optimizer(self, *args: Any, **options: Any) -> Any:
        is_new = self.optimizer is None
        if is_new and self.accelerator.settings:  # The arguments may have changed, as in a search.
            self.accelerator.read_settings()
            _fill_from_arguments(self.accelerator.settings, self.args)
        settings = self.accelerator.settings
        if settings and is_new and building.has(settings, "optimizer"):
            trained = [
                parameter for parameter in self.model.parameters() if parameter.requires_grad
            ]
            self.optimizer = building.build_optimizer(settings, self.model, trained)
        self._stock.create_optimizer(*args, **options)
        if settings and self.lr_scheduler is None:
            settings.built.add("scheduler")  # It is, once the number of steps is known.
        folder, self._plain_checkpoint = self._plain_checkpoint, None
        if folder and (path := Path(folder, OPTIMIZER_NAME)).is_file():  # The engine will shard it.
            self.optimizer.load_state_dict(torch.load(path, "cpu", weights_only=True))
            self._loaded_groups = [dict(group) for group in self.optimizer.param_groups]
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        settings = self.accelerator.settings
        if settings and self.lr_scheduler is None and building.has(settings, "scheduler"):
            warmup = max(self.args.get_warmup_steps(num_training_steps), 1)
            values = {
                "scheduler.params.total_num_steps": (num_training_steps, "the number of steps"),
                "scheduler.params.warmup_num_steps": (warmup, "warmup_steps"),
            }
            (settings := copy.deepcopy(settings)).fill(values, binding=values)
            self.lr_scheduler = building.build_scheduler(settings, optimizer or self.optimizer)
            self._created_lr_scheduler = True
        return self._stock.create_scheduler(num_training_steps, optimizer)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        driver = self._driver
        if not driver or not driver.shards_weights:
            return self._stock.save_model(output_dir, _internal_call)  # type: ignore[no-any-return]
        try:
            self._stock.save_model(output_dir, _internal_call)
        finally:
            driver.meet()
        return None

    def release_model(self) -> None:
        """Ends the training, and leaves an ordinary model. All ranks call it."""
        if driver := self._driver:
            driver.meet()
            driver.close()
            self.accelerator.free_memory()
            self.optimizer = self.lr_scheduler = None

    def get_tp_size(self) -> int:
        return self.accelerator.partners

    def _get_num_items_in_batch(self, *args: Any, **options: Any) -> Any:
        count = self._stock._get_num_items_in_batch(*args, **options)
        # It has been divided by the ranks of a replica, of which `gather` counts only one.
        return count if count is None else count * self.accelerator.partners

    def store_flos(self) -> None:
        self.accelerator.meet()
        self._stock.store_flos()

    def _maybe_log_save_evaluate(self, *args: Any, **options: Any) -> None:
        # It makes collectives of its own, and a callback may be using the model on another rank.
        self.accelerator.meet()
        self._stock._maybe_log_save_evaluate(*args, **options)

    @property
    def _driver(self) -> Driver | None:
        return next(iter(drivers_of(self.model.parameters())), None)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        driver = self._driver
        if state_dict is None and driver:
            state_dict = driver.joined_weights(with_frozen=not self._has_adapter())
        if state_dict is None and self.args.should_save and driver and driver.shards_weights:
            state_dict = driver.weights(with_frozen=not self._has_adapter())
        self._stock._save(output_dir, state_dict)

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """The engine moves only each rank's share, and `prepare` moves a model that has none."""

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self._driver
        extra = {"batch size": self._stock.get_total_train_batch_size(self.args)}
        self._driver.save(Path(output_dir, _FOLDER), extra, with_frozen=not self._has_adapter())
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not _find_state(resume_from_checkpoint):
            self._plain_checkpoint = resume_from_checkpoint  # type: ignore[assignment]
            with self._driver.editing() if self._driver else nullcontext():
                self._stock._load_from_checkpoint(resume_from_checkpoint, model)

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
        # DeepSpeed keeps the config's scheduler to itself, and leaves an adapter's base out.
        is_theirs = folder.name != _FOLDER
        scheduler = self.lr_scheduler if is_theirs and not schedule.is_file() else None
        request = Request(may_lack_frozen=is_theirs and self._has_adapter())
        if not (loaded := self._driver.load(folder, request, scheduler)):
            raise CheckpointError(
                f"The save in {folder} never finished. Resume from an earlier one."
            )
        size = self._stock.get_total_train_batch_size(self.args)
        if not is_theirs and loaded.extra["batch size"] != size and self.args.should_log:
            warnings.warn(
                f"The batch over all ranks has gone from {loaded.extra['batch size']} to {size}, "
                "so samples will be repeated or skipped. Change gradient_accumulation_steps.",
                stacklevel=1,
            )

    def _load_best_model(self) -> None:
        assert self._driver
        folder = _find_state(self.state.best_model_checkpoint)
        if not folder or not self._driver.load(folder, Request(weights_only=True)):
            with self._driver.editing():
                self._stock._load_best_model()

    def _has_adapter(self) -> bool:
        return hasattr(type(self.model), "get_base_model")


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    pass


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    pass


def _find_state(checkpoint: str) -> Path | None:
    """The folder that an engine can load, if Shoal or DeepSpeed made this checkpoint."""
    if (ours := Path(checkpoint, _FOLDER)).is_dir():
        return ours
    return next(Path(checkpoint).glob("global_step*"), None)


def _fill_from_arguments(settings: Settings, args: Any) -> None:
    """As in Transformers, a value that the config gives must equal the argument's."""
    binding = list(TRIAD)
    if settings["elasticity.enabled"]:
        batch, binding = resolve_batch(settings, args.world_size), []
        args.per_device_train_batch_size, args.gradient_accumulation_steps = batch[1:]
    micro, steps = args.per_device_train_batch_size, args.gradient_accumulation_steps
    sizes = [
        (micro * steps * args.world_size // settings.partners, "the batch over all ranks"),
        (micro, "per_device_train_batch_size"),
        (steps, "gradient_accumulation_steps"),
    ]
    values = {
        "gradient_clipping": (max(args.max_grad_norm or 0, 0), "max_grad_norm"),
        f"{_PARAMETERS}.lr": (args.learning_rate, "learning_rate"),
        f"{_PARAMETERS}.betas": ([args.adam_beta1, args.adam_beta2], "adam_beta1 and adam_beta2"),
        f"{_PARAMETERS}.eps": (args.adam_epsilon, "adam_epsilon"),
        f"{_PARAMETERS}.weight_decay": (args.weight_decay, "weight_decay"),
        "scheduler.params.warmup_max_lr": (args.learning_rate, "learning_rate"),
    }
    batches = dict(zip(TRIAD, sizes, strict=True)) if binding else {}
    settings.fill(
        values | batches | {"scheduler.params.warmup_min_lr": (0, "the default")},
        binding=[*binding, *values],
    )
    settings.leave_open("gradient_clipping")  # The Trainer passes max_grad_norm at each step.
