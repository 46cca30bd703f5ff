"""Checks that a model fits in memory, before anything is allocated for it."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import nn

from shoal._utils.formatting import describe_bytes, describe_needs
from shoal.comm.control.channel import Channel
from shoal.errors import ConfigError
from shoal.system import devices
from shoal.system.memory import require_memory

_ADVICE = "Train fewer parameters (as LoRA does), use more {}, or offload the optimizer's state."


def check_memory(
    on_device: dict[str, int],
    on_host: dict[str, int],
    device: torch.device,
    parameters: Sequence[nn.Parameter],
    channel: Channel,
) -> None:
    """All ranks call it, each with the bytes that it needs for each purpose."""
    # The ranks' own copies are about to be freed. A memory-mapped copy frees nothing, but we
    # cannot detect that, and must not reject a model that would fit.
    own: Counter[torch.device] = Counter()
    for parameter in parameters:
        own[parameter.device] += parameter.nbytes
    ours = on_device | on_host if device.type == "cpu" else on_host
    by_rank = channel.all_gather([own[torch.device("cpu")], *ours.values()])
    neighbours = [by_rank[rank] for rank in channel.control.host.ranks]
    freed, *totals = map(sum, zip(*neighbours, strict=True))
    needs = dict(zip(ours, totals, strict=True))
    with channel.sync_errors():
        require_memory(needs, _ADVICE.format("hosts"), freed)
        if device.type != "cpu" and (free := devices.free_memory(device)) is not None:
            available = free + own[device]
            if sum(on_device.values()) > available:
                raise ConfigError(
                    f"The model is too large for {device}. {describe_needs(on_device)}, and "
                    f"{describe_bytes(available)} is available. {_ADVICE.format('GPUs')}"
                )
