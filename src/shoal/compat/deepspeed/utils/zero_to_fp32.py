"""Reads a checkpoint's weights in one process, whether DeepSpeed or Shoal saved it."""

from typing import Any

from torch import Tensor, nn

from shoal.checkpoint.format.values import read_all
from shoal.checkpoint.readers import as_folder, open_checkpoint, require_checkpoint
from shoal.compat.driver import Folder


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder, tag: str | None = None
) -> dict[str, Any]:
    folder = as_folder(checkpoint_dir) / (tag or "")
    with open_checkpoint(require_checkpoint(folder, None)) as checkpoint:
        state = read_all(checkpoint.model)
    return {
        name: value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
        for name, value in state.items()
    }


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: Folder, tag: str | None = None
) -> nn.Module:
    """For a model that is not under an engine."""
    model.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag))
    return model
