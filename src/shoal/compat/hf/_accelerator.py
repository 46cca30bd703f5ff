"""An `Accelerator` that gives each optimizer, with the models that it trains, an engine."""

import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal._utils.patching import patched
from shoal.checkpoint.load.model_match import LoadOptions
from shoal.compat.deepspeed._logs import StepLogs
from shoal.compat.deepspeed.config import translation
from shoal.compat.deepspeed.config.batch import resolve_batch
from shoal.compat.deepspeed.config.keys import ACCUMULATION, MICRO, TOTAL
from shoal.compat.deepspeed.config.settings import Settings
from shoal.compat.deepspeed.moe.layer import find_degree
from shoal.compat.driver import Driver, drivers_of, run_backward, scale_losses
from shoal.compat.hf._optimizer import (
    EngineOptimizer,
    OptimizerDriver,
    build_optimizer,
    build_scheduler,
)
from shoal.compat.hf._replica_accelerator import ReplicaAccelerator
from shoal.config import Config, Offload
from shoal.engine.ordinary_loop import is_taken_over
from shoal.errors import CheckpointError, ConfigError, ShoalError
from shoal.job import job
from shoal.optim.loss_scale import LossScaleConfig
from shoal.optim.optimizers import parameters_of
from shoal.system.schedulers import find_task


class _Accelerators(weakref.WeakSet["Accelerator"]):
    """Accelerate would have given their models to DDP. Here only an engine averages gradients."""

    def __init__(self) -> None:
        super().__init__()
        register_optimizer_step_pre_hook(self._check)

    def _check(self, optimizer: Optimizer, *_: object) -> None:
        if is_taken_over(optimizer):
            return
        held = set(map(id, parameters_of([optimizer])))
        for model in (model for each in self for model in each._models):
            if any(id(each) in held and each.requires_grad for each in model.parameters()):
                raise ShoalError(
                    f"A {type(model).__name__} has been through prepare(), and this "
                    f"{type(optimizer).__name__} of it has not, so it has no averaged gradients. "
                    "Prepare the model with one optimizer for all that is trained."
                )


class Accelerator(ReplicaAccelerator):
    """`shoal_config` is a `shoal.Config`, or a DeepSpeed config as a dict or a path."""

    gradient_accumulation_steps: int
    scaler: Any
    _scales_losses, _batch_size = False, 1
    # The Trainer sets these two.
    trainer: Callable[[], Any] | None = None  # A weak reference to it.
    loss_weight: Callable[[Tensor], float] | None = None  # Returns a loss's weight.

    def __init__(self, *args: Any, shoal_config: Any = None, **options: Any) -> None:
        if plugin := options.pop("deepspeed_plugin", None):
            shoal_config = shoal_config or plugin.deepspeed_config
        super().__init__(*args, _timeout=getattr(shoal_config, "timeout", None), **options)
        self.attach(shoal_config, translation.default_timeout())
        if settings := self.settings:
            steps = self.gradient_accumulation_steps
            is_implied = settings["elasticity.enabled"] or (settings[TOTAL] and settings[MICRO])
            if (is_implied or settings[ACCUMULATION]) and steps == 1:
                steps = settings[ACCUMULATION] or resolve_batch(settings, self.num_processes)[2]
            settings.fill({ACCUMULATION: (steps, "gradient_accumulation_steps")}, [ACCUMULATION])
            self.gradient_accumulation_steps = steps

    def attach(self, config: Any, timeout: float) -> None:
        """Completes an instance that Accelerate has set up."""
        self._check_state()
        if self.num_processes > 1:
            job.state(_Accelerators).add(self)
        is_native = isinstance(config, Config | None)
        self._source = None if is_native else config
        self._config = (config or Config(timeout=timeout)) if is_native else None
        self._timeout, self._is_preparing = timeout, False
        self._frozen: list[Driver] = []  # Those of a Trainer's reference, reward or teacher models.
        self._scales_losses, self.scaler = self._scales_losses or self.scaler is not None, None
        self.read_settings()
        if (self.settings or self._config).precision != "auto":  # type: ignore[union-attr]
            self.native_amp = False

    def read_settings(self) -> None:
        """Reads the config again, so that its "auto" values can be filled in anew."""
        self.settings = None if self._source is None else Settings(self._source)
        if self.settings:
            self._match_precision(self.settings)
            self.settings.check(self.device.type != "cpu")

    @property
    def drivers(self) -> list[OptimizerDriver]:
        return [optimizer.driver for optimizer in self._optimizers if optimizer.driver]

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        sizes = [each.batch_size for each in args if getattr(each, "batch_size", None)]
        if self.settings and sizes and any(hasattr(each, "parameters") for each in args):
            self._check_batch(self.settings, sizes[0])
        with patched(self, _is_preparing=True):
            objects = self._replace_dummies(args)
            prepared = super().prepare(*objects, device_placement=device_placement)
        self._start_engines()
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        # That mode leaves out DDP.
        prepared = super().prepare_model(model, device_placement=False, evaluation_mode=True)
        if evaluation_mode and self._is_auxiliary(model):
            self._frozen.append(Driver(model, None, self._frozen_config()))
        self._start_engines()
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if not isinstance(optimizer, EngineOptimizer):
            optimizer = EngineOptimizer(optimizer, self._frozen)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        self._start_engines()
        return optimizer

    def backward(self, loss: Tensor, retain_graph: bool = False, **options: Any) -> None:
        if not self.drivers or len(self.drivers) < len(self._optimizers):
            raise ShoalError(
                "backward() needs each optimizer and its model to go through prepare()."
            )
        weight = 1 / (self.gradient_accumulation_steps * self.num_processes // self.replica_size)
        weight = self.loss_weight(loss) if self.loss_weight else weight
        with self._optimizers[0].timing("backward"):
            if options:  # The engine averages torch's own call over the replicas.
                scaled = loss * (weight * self.num_processes / self.replica_size)
                scaled.backward(retain_graph=retain_graph or None, **options)
            else:
                run_backward(loss, self.drivers, weight, retain_graph)
        has_loss_scale = any(driver.loss_scale.value != 1 for driver in self.drivers)
        is_scaled = self.loss_weight or weight != 1 or has_loss_scale
        for model in self._unsharded_models() if is_scaled else ():
            if any(parameter.grad is not None for parameter in model.parameters()):
                raise ShoalError(
                    f"A {type(model).__name__} got gradients, and its optimizer has not been "
                    "through prepare(), so they are not averaged over the batch. Prepare that "
                    "too, or freeze the model with requires_grad_(False)."
                )

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        if not self.sync_gradients:
            return torch.tensor(math.nan)
        for optimizer in self._optimizers if self._config_sets_clipping() else ():
            if math.isfinite(max_norm) and max_norm != optimizer.clip_norm and self.is_main_process:
                warnings.warn(
                    f"The config's clipping, {optimizer.clip_norm or 'none'}, overrides that "
                    f"of clip_grad_norm_(), {max_norm}. Take it out of one of them.",
                    stacklevel=2,
                )
            max_norm = math.inf
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        if self.sync_gradients:
            nn.utils.clip_grad_value_(parameters, clip_value)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """The engine does so as each gradient arrives."""

    def synchronize(self) -> None:
        for driver in (self.drivers or self._frozen) if not self.stage_group else ():
            driver.synchronize()

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        drivers = drivers_of(model.parameters())
        if drivers and (full := drivers[0].unsliced_weights(with_frozen=True)):
            return full
        state = super().get_state_dict(model, unwrap)  # It fetches sharded weights.
        self.synchronize()
        return state

    def save_state(self, *args: Any, **options: Any) -> Any:
        def save(_: Any, __: Any, folder: str) -> None:
            for number, driver in enumerate(drivers):
                driver.save(_engine_folder(folder, number), None)

        with self._without_engines() as drivers, self.register_save_state_pre_hook(save):
            return super().save_state(*args, **options)

    def load_state(self, input_dir: str | None = None, *args: Any, **options: Any) -> Any:
        if input_dir and Path(input_dir, "optimizer.bin").exists():  # Accelerate's own files.
            return super().load_state(input_dir, *args, **options)

        def load(_: Any, folder: str) -> None:
            for number, driver in enumerate(drivers):
                deepspeed = Path(folder, "pytorch_model" + f"_{number}" * bool(number))
                path = deepspeed if deepspeed.is_dir() else _engine_folder(folder, number)
                if not driver.load(path, LoadOptions()):
                    raise CheckpointError(f"{folder} has no state that Shoal or DeepSpeed saved.")

        with self._without_engines() as drivers, self.register_load_state_pre_hook(load):
            return super().load_state(input_dir, *args, **options)

    @contextmanager
    def _without_engines(self) -> Iterator[list[OptimizerDriver]]:
        """Hides from Accelerate what the engines save for themselves."""
        self.synchronize()
        drivers = self.drivers
        with patched(self, _models=self._unsharded_models(), _optimizers=[]):
            yield drivers

    def _unsharded_models(self) -> list[nn.Module]:
        return [m for m in self._models if set(drivers_of(m.parameters())) <= set(self._frozen)]

    def _is_auxiliary(self, model: nn.Module) -> bool:
        """Whether a Trainer has it beside its own model, and Transformers has not placed it."""
        if not (trainer := self.trainer and self.trainer()) or drivers_of(model.parameters()):
            return False
        if getattr(model, "is_quantized", False) or len(getattr(model, "hf_device_map", ())) > 1:
            return False
        trained = set(map(id, trainer.model.parameters()))
        return trained.isdisjoint(map(id, model.parameters())) and self.num_processes > 1

    def _frozen_config(self) -> Config:
        """It has the trained model's precision, so that equal weights give equal results."""
        config = self._engine_config()
        if config.pipeline_parallel > 1:  # It runs inside a pass, where no stage can serve another.
            kept = ("device", "precision", "kernels", "timeout")
            return Config(stage=0, **{name: getattr(config, name) for name in kept})
        offload = Offload(weights=True) if config.offload and config.offload.weights else None
        unsplit = {"tensor_parallel": 1, "sequence_parallel": 1, "expert_parallel": 1}
        return replace(config, offload=offload, tp_plan=None, **unsplit)  # type: ignore[arg-type]

    def _engine_config(self) -> Config:
        on_gpu, config = self.device.type != "cpu", self._config
        if self.settings:
            ranks = self.num_processes
            config = translation.engine_config(self.settings, on_gpu, self._timeout, ranks)
        assert config
        return config if on_gpu else replace(config, device="cpu")

    def _start_engines(self) -> None:
        if self._is_preparing:
            return
        for optimizer in (each for each in self._optimizers if not each.driver):
            held = set(map(id, parameters_of([optimizer])))
            models = [m for m in self._models if not held.isdisjoint(map(id, m.parameters()))]
            if models:
                model = models[0] if len(models) == 1 else nn.ModuleList(models)
                self._start_engine(optimizer, model)
        for model in self._unsharded_models() if self.device_placement else ():
            if not drivers_of(model.parameters()):
                model.to(self.device)

    def _start_engine(self, optimizer: EngineOptimizer, model: nn.Module) -> None:
        if set(drivers_of(model.parameters())) & set(self.drivers):
            raise ConfigError("A model can have only one optimizer here. Give that several groups.")
        if self.settings:
            self.settings.expert_parallel = find_degree(model)
        config, scaling = self._engine_config(), LossScaleConfig()
        if settings := self.settings:
            scaling = translation.scale_config(settings)
            if settings["gradient_allreduce_op"] == "sum" or settings["torch_autocast.enabled"]:
                raise ConfigError(
                    f'{settings.origin}: gradient_allreduce_op "sum" and torch_autocast work only '
                    "with initialize(). For autocast, use mixed_precision and no DeepSpeed config."
                )
            for section, dummy in (("optimizer", DummyOptim), ("scheduler", DummyScheduler)):
                if settings.has_section(section) and section not in settings.built:
                    raise settings.error(
                        section,
                        f"would have no effect. Remove it, or let it replace the script's own: "
                        f"give the Trainer none, or prepare() a {dummy.__name__} with the model.",
                    )
            if self.is_main_process and not self.drivers:
                settings.warn_of_unused_keys()
        optimizer.driver = OptimizerDriver(model, optimizer.optimizer, config)
        scale_losses(optimizer.driver.engine, scaling, self._scales_losses)
        is_auto = settings and settings.is_auto("gradient_clipping")
        if settings:
            optimizer.logs = StepLogs(settings, optimizer.driver)
            optimizer.batch_size = settings[TOTAL] or self._count_batch()
        optimizer.clip_norm = None if is_auto else config.clip_norm

    def _count_batch(self) -> int:
        if not (trainer := self.trainer and self.trainer()):
            return self._batch_size
        return int(trainer.get_total_train_batch_size(trainer.args))

    def _check_batch(self, settings: Settings, size: int) -> None:
        micro = size // self.num_processes if self.split_batches else size
        steps = self.gradient_accumulation_steps
        total = micro * steps * self.num_processes // self.replica_size
        self._batch_size = total
        values = {MICRO: (micro, "the loader's"), TOTAL: (total, "the batch over all ranks")}
        settings.fill(values, binding=[] if settings["elasticity.enabled"] else values)

    def _config_sets_clipping(self) -> bool:
        if self.settings:
            return self.settings.has_value("gradient_clipping")
        return bool(self._config and self._config.clip_norm)

    def _match_precision(self, settings: Settings) -> None:
        for name in ("fp16", "bf16"):
            key, is_on = f"{name}.enabled", self.mixed_precision == name
            settings.fill({key: (is_on, name)}, binding=[key] if is_on else [])
            if is_on:
                settings.set(key, True, f"from {name}")

    def _check_state(self) -> None:
        others = self.state.distributed_type.value in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA")
        if others or getattr(self, "parallelism_config", None):
            raise ConfigError(
                "Accelerate is set up for DeepSpeed, FSDP or another way to shard. Take that from "
                "the arguments and the launcher's config, and give a DeepSpeed config to "
                "shoal.compat.hf.TrainingArguments(deepspeed=...), or as shoal_config=."
            )
        ranks = int(os.environ.get("WORLD_SIZE") or (task.size if (task := find_task()) else 1))
        ranks = dist.get_world_size() if dist.is_initialized() else ranks
        if ranks != self.num_processes:
            raise ConfigError(
                f"The job has {ranks} ranks, and Accelerate sees {self.num_processes}. Use "
                "shoal.compat.hf.TrainingArguments. With other arguments, start the script with "
                "`shoal run`, and on the CPU pass use_cpu=True."
            )

    def _replace_dummies(self, args: tuple[Any, ...]) -> list[Any]:
        """Replaces each `DummyOptim` and `DummyScheduler` by an object built from the config."""
        settings, made = self.settings, dict[int, Any]()
        models = nn.ModuleList(m for m in (*self._models, *args) if isinstance(m, nn.Module))
        for each in args:
            if isinstance(each, DummyOptim):
                made[id(each)] = self.prepare_optimizer(build_optimizer(settings, models, each))
        for each in (each for each in args if isinstance(each, DummyScheduler)):
            optimizer = made.get(id(each.optimizer), each.optimizer)
            scheduler = build_scheduler(settings, optimizer, each)
            # As under DeepSpeed, it steps once for each update, and not once for each rank.
            made[id(each)] = AcceleratedScheduler(scheduler, self._optimizers, split_batches=True)
            vars(scheduler).setdefault("_step_count", 0)  # Accelerate counts there.
            self._schedulers.append(made[id(each)])
        return [made.get(id(each), each) for each in args]


def _engine_folder(folder: str, number: int) -> Path:
    return Path(folder, f"shoal-{number}")
