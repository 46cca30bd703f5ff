"""What `--adopt` makes of Accelerate's class. It still wraps models in DDP, which is Shoal's."""

import os
from typing import Any

import accelerate
import torch
from accelerate.utils import convert_to_fp32, get_mixed_precision_context_manager
from torch import nn

from shoal._utils.patching import patched
from shoal.comm.control import bootstrap
from shoal.compat.deepspeed.config import translation
from shoal.hf.fusion.autocast import AutocastForward
from shoal.system.schedulers import find_task


class DdpAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    def __init__(self, *args: Any, _timeout: float | None = None, **options: Any) -> None:
        on_cpu = args[4] if len(args) > 4 else options.get("cpu") or not has_gpu()
        if on_cpu and len(args) <= 4:  # Otherwise each rank would train alone.
            options["cpu"] = True
        for handler in options.get("kwargs_handlers") or ():
            if limit := getattr(handler, "timeout", None):
                _timeout = _timeout or limit.total_seconds()
        join_job(on_cpu, _timeout or translation.default_timeout())
        super().__init__(*args, **options)

    def prepare_model(self, model: nn.Module, *args: Any, **options: Any) -> Any:
        """Accelerate's own autocast would hide the model's `forward` from the fused loss."""
        if self.native_amp and not isinstance(model.forward, AutocastForward):
            context = get_mixed_precision_context_manager(True, self.autocast_handler)
            vars(model)["_original_forward"] = model.forward  # `unwrap_model` looks for it.
            vars(model)["forward"] = AutocastForward(model.forward, context, convert_to_fp32)
        with patched(self, native_amp=False):
            return super().prepare_model(model, *args, **options)


def has_gpu() -> bool:
    """As in Accelerate, one whose driver does not work is not counted."""
    return torch.accelerator.is_available()


def join_job(on_cpu: bool, timeout: float) -> None:
    """Makes the process group before Accelerate does, unless a launcher has prepared a GPU job.

    Accelerate ignores Slurm, would serve a store with no secret, and on the CPU would use Gloo.
    """
    is_launched = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    is_prepared = not on_cpu and is_launched and {"WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys()
    if ("WORLD_SIZE" in os.environ or find_task()) and not is_prepared:
        control = bootstrap.join(timeout)
        os.environ.setdefault("LOCAL_RANK", str(control.host.local_rank))
