"""`TrainerMixin`, and the Trainers that use it to run on Shoal's `Accelerator`."""

import copy
import math
import weakref
from typing import Any

import transformers

from shoal.compat.deepspeed.config import factories
from shoal.compat.deepspeed.config.batch import BATCH_KEYS, resolve_batch
from shoal.compat.deepspeed.config.settings import Settings
from shoal.compat.hf._accelerator import Accelerator
from shoal.compat.hf._arguments import defer_deepspeed
from shoal.compat.hf._checkpoints import CheckpointMixin
from shoal.compat.hf._losses import LossMixin
from shoal.errors import ConfigError
from shoal.optim.optimizers import parameters_of

_PARAMETERS = "optimizer.params"


class TrainerMixin(CheckpointMixin, LossMixin):
    """Put it before any `Trainer`, as in `class Mine(TrainerMixin, SFTTrainer)`.

    `shoal_config` is a `shoal.Config`, or a DeepSpeed config as a dict or a path. The default is
    the arguments' `deepspeed`.
    """

    def __init__(self, *args: Any, shoal_config: Any = None, **options: Any) -> None:
        self._shoal_config = shoal_config
        super().__init__(*args, **options)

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
        # Trainer hard-codes the accelerator's class, and has already configured this instance.
        self.accelerator.__class__ = Accelerator
        config = self.args.deepspeed if self._shoal_config is None else self._shoal_config
        self.accelerator.attach(config, self.args.ddp_timeout)
        self.accelerator.trainer = weakref.ref(self)
        if settings := self.accelerator.settings:
            _fill_from_arguments(settings, self.args)

    def create_optimizer(self, *args: Any, **options: Any) -> Any:
        is_new = self.optimizer is None
        if is_new and self.accelerator.settings:  # The arguments may have changed, as in a search.
            self.accelerator.read_settings()
            _fill_from_arguments(self.accelerator.settings, self.args)
        settings = self.accelerator.settings
        if settings and is_new and settings.has_section("optimizer"):
            trained = [each for each in self.model.parameters() if each.requires_grad]
            self.optimizer = factories.build_optimizer(settings, self.model, trained)
        self._stock.create_optimizer(*args, **options)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        settings = self.accelerator.settings
        if settings and self.lr_scheduler is None and settings.has_section("scheduler"):
            warmup = max(self.args.get_warmup_steps(num_training_steps), 1)
            values = {
                "scheduler.params.total_num_steps": (num_training_steps, "the number of steps"),
                "scheduler.params.warmup_num_steps": (warmup, "warmup_steps"),
            }
            (settings := copy.deepcopy(settings)).fill(values, binding=values)
            self.lr_scheduler = factories.build_scheduler(settings, optimizer or self.optimizer)
            self._created_lr_scheduler = True
        return self._stock.create_scheduler(num_training_steps, optimizer)

    def release_model(self) -> None:
        """Closes the engine, and leaves an ordinary model. All ranks call it."""
        if driver := self._driver:
            driver.synchronize()
            driver.close()
            self.accelerator.free_memory()
            self.optimizer = self.lr_scheduler = None

    def get_tp_size(self) -> int:
        return self.accelerator.replica_size

    def store_flos(self) -> None:
        self.accelerator.synchronize()
        self._stock.store_flos()

    def _maybe_log_save_evaluate(self, *args: Any, **options: Any) -> None:
        # It makes collectives of its own, and a callback may be using the model on another rank.
        self.accelerator.synchronize()
        self._stock._maybe_log_save_evaluate(*args, **options)

    def _clip_grad_norm(self, model: Any) -> Any:
        return self._clip_to(self.args.max_grad_norm)

    def _clip_to(self, limit: float) -> Any:
        """The optimizer may train more than the model."""
        trained = parameters_of([self.optimizer])
        return self.accelerator.clip_grad_norm_(trained, limit)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        if grad_norm is None:
            grad_norm = self._clip_to(math.inf)
        return self._stock._get_grad_norm(model, grad_norm=grad_norm)

    def _wrap_model(self, model: Any, training: bool = True, dataloader: Any = None) -> Any:
        """Runs after the optimizer is made, by whichever class, and before the engine is."""
        if training:
            self._load_stock_optimizer()
            if self.accelerator.settings and self.lr_scheduler is None:
                self.accelerator.settings.built.add("scheduler")  # It is built after the engine.
        return self._stock._wrap_model(model, training, dataloader)

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """Does nothing: the engine moves each rank's shard, and `prepare` any unsharded model."""


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    pass


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    pass


defer_deepspeed(TrainerMixin)


def _fill_from_arguments(settings: Settings, args: Any) -> None:
    """As in Transformers, a value that the config gives must equal the argument's."""
    binding = list(BATCH_KEYS)
    if settings["elasticity.enabled"]:
        batch, binding = resolve_batch(settings, args.world_size), []
        args.per_device_train_batch_size, args.gradient_accumulation_steps = batch[1:]
    micro, steps = args.per_device_train_batch_size, args.gradient_accumulation_steps
    sizes = [
        (micro * steps * args.world_size // settings.replica_size, "the batch over all ranks"),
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
    batches = dict(zip(BATCH_KEYS, sizes, strict=True)) if binding else {}
    settings.fill(
        values | batches | {"scheduler.params.warmup_min_lr": (0, "the default")},
        binding=[*binding, *values],
    )
    settings.set_auto("gradient_clipping")  # The Trainer passes max_grad_norm at each step.
