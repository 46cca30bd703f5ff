"""Matches a tensor-parallel plan, in Transformers' `tp_plan` format, to a model's modules."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from shoal.errors import ConfigError
from shoal.hf.models import bare_name, find_pretrained

COLUMN_STYLES = ("colwise", "packed_colwise", "packed_qkv")
PARTIAL_GRAD = "replicated_with_grad_allreduce"
REPLICATED_STYLES = ("replicate", "embedding_rowwise")
_STANDALONE_STYLES = ("colwise_gather_output", "rowwise_split_input")
STYLES = (*COLUMN_STYLES, "rowwise", *_STANDALONE_STYLES, PARTIAL_GRAD, *REPLICATED_STYLES)

_OLD_NAMES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}
# Transformers has no plan for GPT-2, and its plan for Phi-3 gathers after every layer.
_BUILTIN_PLANS = {
    "gpt2": {
        "h.*.attn.c_attn": "packed_qkv",
        "h.*.attn.c_proj": "rowwise",
        "h.*.mlp.c_fc": "colwise",
        "h.*.mlp.c_proj": "rowwise",
    },
    "phi3": {
        "layers.*.self_attn.qkv_proj": "packed_qkv",
        "layers.*.self_attn.o_proj": "rowwise",
        "layers.*.mlp.gate_up_proj": "packed_colwise",
        "layers.*.mlp.down_proj": "rowwise",
    },
}


class Entry(NamedTuple):
    name: str
    module: Any
    style: str


def match_plan(model: nn.Module, given: Mapping[str, str] | None) -> list[Entry]:
    """Returns the matches block by block, and within a block in the plan's order."""
    plan = dict(given) if given is not None else _find_plan(model)
    if not plan:
        raise ConfigError(
            f"{type(model).__name__} has no plan for tensor parallelism. Give one, as in "
            'Config(tp_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}).'
        )
    found: dict[int, tuple[tuple[Any, ...], Entry]] = {}
    for number, (pattern, written) in enumerate(plan.items()):
        if (style := _OLD_NAMES.get(written, written)) not in STYLES:
            raise ConfigError(
                f"{pattern!r} has the style {written!r}, and Shoal knows {', '.join(STYLES)}. "
                "Give a plan of those as Config(tp_plan=...)."
            )
        expression = re.compile("([^.]+)".join(map(re.escape, pattern.split("*"))))
        matches = [
            (match.groups(), name, module)
            for name, module in model.named_modules()
            if (match := expression.fullmatch(bare_name(name))) and not name.endswith("base_layer")
        ]
        if not matches and given is not None:
            raise ConfigError(f"tp_plan has {pattern!r}, and the model has no such module.")
        for stars, name, module in matches:
            found[id(module)] = (stars, number), Entry(name, module, style)
    return [entry for _, entry in sorted(found.values(), key=lambda each: each[0])]


def _find_plan(model: nn.Module) -> dict[str, str]:
    path, pretrained = find_pretrained(model) or ("", model)
    plan = dict(getattr(pretrained, "tp_plan", None) or {})
    if own := _BUILTIN_PLANS.get(getattr(getattr(pretrained, "config", None), "model_type", "")):
        base = "" if pretrained.base_model is pretrained else f"{pretrained.base_model_prefix}."
        plan = {base + pattern: style for pattern, style in own.items()}
        plan["lm_head"] = "colwise_gather_output"
    if not any("*" in pattern for pattern in plan) and hasattr(pretrained, "config"):
        return {}  # It would split only the head.
    # `experts.py` slices the experts.
    kept = {pattern: style for pattern, style in plan.items() if ".experts" not in pattern}
    return {bare_name(f"{path}.{pattern}".lstrip(".")): style for pattern, style in kept.items()}
