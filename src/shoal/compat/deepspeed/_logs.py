"""What a config asks to be printed or recorded: progress, times, monitors and a FLOPs profile."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shoal._utils.formatting import table
from shoal.compat.deepspeed._monitor import Monitor
from shoal.compat.deepspeed.config.settings import Settings
from shoal.compat.driver import Driver
from shoal.engine import Profile, StepStats
from shoal.profile import results
from shoal.system import devices

_PHASES = {"forward": "fwd", "backward": "bwd", "step": "step"}  # DeepSpeed's two names for each.


class _Clock:
    """The milliseconds of each phase. Reading it waits for the device."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.totals, self._device, self._started = Counter[str](), device, dict[str, float]()
        self._hooks = [
            model.register_forward_pre_hook(self._before_forward, prepend=True),
            model.register_forward_hook(self._after_forward),
        ]

    def start(self, phase: str) -> None:
        self._started[phase] = self._now()

    def stop(self, phase: str) -> None:
        if phase in self._started:
            self.totals[phase] += self._now() - self._started.pop(phase)  # type: ignore[assignment]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, *_: object) -> None:
        if torch.is_grad_enabled():
            self.start("forward")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_forward(self, *_: object) -> None:
        self.stop("forward")

    def _now(self) -> float:
        devices.synchronize(self._device)
        return 1000 * time.perf_counter()


class StepLogs:
    def __init__(self, settings: Settings, driver: Driver, timed: nn.Module | None = None) -> None:
        """All ranks call it. The calls of `timed`, or else of the model, are the forward passes."""
        self._settings, self._engine, self._optimizer = settings, driver.engine, driver.optimizer
        self._prints, self._scale = driver.engine.rank == 0, driver.loss_scale
        with driver.on_all_ranks("the start of the monitors"):
            self.monitor = Monitor(settings, driver.engine.rank)
        has_clock = settings["wall_clock_breakdown"]
        timed = driver.model if timed is None else timed
        self._clock = _Clock(timed, driver.engine.device) if has_clock else None
        self._skipped, self._since = 0, (time.perf_counter(), 0)
        self._profiling = ExitStack()
        self._profile: Profile | None = None
        self._start_profile_if_due()
        driver.on_close = self._close

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Forward passes inside the block, as in a pipeline's, do not count for this phase."""
        if clock := self._clock:
            clock.start(phase)
            before = clock.totals["forward"]
        yield
        if clock:
            clock.stop(phase)
            clock.totals[phase] -= clock.totals["forward"] - before

    def after_step(self, stats: StepStats, batch_size: int, samples: int) -> None:
        """All ranks call it. `samples` counts all that have been trained on."""
        self._skipped += stats.skipped
        self._since = self._since[0], self._since[1] + batch_size
        values = {
            "train_loss": stats.loss,
            "lr": self._optimizer.param_groups[0].get("lr", stats.lr),
        }
        values |= {"loss_scale": self._scale.value} if self._scale.is_dynamic else {}
        if (every := self._settings["steps_per_print"]) and stats.step % every == 0:
            self._print_progress(stats)
        if self._clock:
            times = {phase: self._clock.totals.pop(phase, 0.0) for phase in _PHASES}
            values |= {f"elapsed_time_ms_{phase}": ms for phase, ms in times.items()}
            self._print(
                " | ".join(["time (ms)", *(f"{_PHASES[p]}: {ms:.2f}" for p, ms in times.items())])
            )
        self.monitor.write_events((f"Train/Samples/{k}", v, samples) for k, v in values.items())
        if profile := self._profile:
            self._profile = None
            self._profiling.close()
            self._write_profile(profile)
        self._start_profile_if_due()

    def _close(self) -> None:
        """It drops a profile whose step never came."""
        self._profiling.__exit__(GeneratorExit, GeneratorExit(), None)
        if self._clock:
            self._clock.close()

    def _print_progress(self, stats: StepStats) -> None:
        groups, (start, samples) = self._optimizer.param_groups, self._since
        self._since = time.perf_counter(), 0
        rates = [float(group.get("lr") or 0) for group in groups]
        momenta = [group.get("betas", group.get("momentum", 0.0)) for group in groups]
        self._print(
            f"step={stats.step}, skipped={self._skipped}, lr={rates}, mom={momenta}, "
            f"loss={stats.loss:.6g}, SamplesPerSec={samples / (self._since[0] - start):.6g}"
        )

    def _start_profile_if_due(self) -> None:
        settings = self._settings
        if (
            settings["flops_profiler.enabled"]
            and self._engine.step_count == settings["flops_profiler.profile_step"]
        ):
            self._profile = self._profiling.enter_context(self._engine.profile())

    def _write_profile(self, profile: Profile) -> None:
        options = {key: self._settings[f"flops_profiler.{key}"] for key in _PROFILE_OPTIONS}
        text = _describe_profile(profile, **options)
        if not (path := self._settings["flops_profiler.output_file"]):
            self._print(text)
        elif self._prints:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(f"{text}\n", "utf-8")

    def _print(self, text: str) -> None:
        if self._prints:
            print(text, flush=True)


_PROFILE_OPTIONS = "module_depth", "top_modules", "detailed"


def _describe_profile(profile: Profile, module_depth: int, top_modules: int, detailed: Any) -> str:
    rows, by_depth = results.module_rows(profile), dict[int, list[str]]()
    for name in rows:
        by_depth.setdefault(name.count(".") + bool(name), []).append(name)
    depths = [depth for depth in by_depth if module_depth < 0 or depth <= module_depth]
    costliest = [
        rows[name]
        for depth in depths
        for name in sorted(by_depth[depth], key=lambda n: -profile.modules[n].forward_flops)[
            :top_modules
        ]
    ]
    parts = [f"FLOPs profile: {results.headline(profile)}", table(results.time_rows(profile), 1)]
    parts.append(f"The most FLOPs at each depth:\n{table([results.MODULE_COLUMNS, *costliest], 1)}")
    shown = [row for name, row in rows.items() if any(name in by_depth[d] for d in depths)]
    parts += [f"Each module:\n{table([results.MODULE_COLUMNS, *shown], 1)}"] if detailed else []
    return "\n\n".join(parts)
