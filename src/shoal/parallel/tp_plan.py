"""Matches a tensor-parallel plan, in Transformers' `tp_plan` format, to a model's modules."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from shoal.errors import ConfigError
from shoal.hf.models import bare_name, find_pretrained
from shoal.parallel.advice import OTHER_SPLITS

COLUMN_STYLES = ("colwise", "packed_colwise", "packed_qkv")
PARTIAL_GRAD = "replicated_with_grad_allreduce"
LATENT = "mla_kv_a_proj"
REPLICATED_STYLES = ("replicate", "embedding_rowwise", "embedding_colwise")
_STANDALONE_STYLES = ("colwise_gather_output", "rowwise_split_input")
STYLES = (*COLUMN_STYLES, "rowwise", *_STANDALONE_STYLES, LATENT, PARTIAL_GRAD, *REPLICATED_STYLES)

_SYNONYMS = {
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    "unit_colwise": "colwise",
    "unit_rowwise": "rowwise",
}
_NO_STYLE = "local_params"  # It tells Transformers to unwrap a module's DTensors.
_PEFT_COPY = re.compile(r"\.(original_module|modules_to_save\.[^.]+)(?=\.|$)")
# Transformers has no plan for most of these, and its plan for Phi-3 gathers after every layer.
_BUILTIN_PLANS = {
    "gpt2": {
        "h.*.attn.c_attn": "packed_qkv",
        "h.*.attn.c_proj": "rowwise",
        "h.*.mlp.c_fc": "colwise",
        "h.*.mlp.c_proj": "rowwise",
    },
    "gpt_oss": {
        "layers.*.self_attn.q_proj": "colwise",
        "layers.*.self_attn.k_proj": "colwise",
        "layers.*.self_attn.v_proj": "colwise",
        "layers.*.self_attn.sinks": "colwise",
        "layers.*.self_attn.o_proj": "rowwise",
    },
    "opt": {
        "decoder.layers.*.self_attn.q_proj": "colwise",
        "decoder.layers.*.self_attn.k_proj": "colwise",
        "decoder.layers.*.self_attn.v_proj": "colwise",
        "decoder.layers.*.self_attn.out_proj": "rowwise",
        "decoder.layers.*.self_attn_layer_norm": "replicate",
        "decoder.layers.*.final_layer_norm": "replicate",
        "decoder.layers.*.fc1": "colwise",
        "decoder.layers.*.fc2": "rowwise",
    },
    "t5": {
        "*.block.*.layer.*.*.q": "colwise",
        "*.block.*.layer.*.*.k": "colwise",
        "*.block.*.layer.*.*.v": "colwise",
        "*.block.*.layer.*.*.relative_attention_bias.weight": "colwise",
        "*.block.*.layer.*.*.o": "rowwise",
        "*.block.*.layer.*.*.wi": "colwise",
        "*.block.*.layer.*.*.wi_0": "colwise",
        "*.block.*.layer.*.*.wi_1": "colwise",
        "*.block.*.layer.*.*.wo": "rowwise",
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
    module: Any  # Or a parameter.
    style: str


def match_plan(model: nn.Module, given: Mapping[str, str] | None) -> list[Entry]:
    """Returns the matches block by block, and within a block in the plan's order."""
    plan = dict(given) if given is not None else _find_plan(model)
    if not plan:
        raise ConfigError(
            f"{type(model).__name__} has no plan for tensor parallelism. Give one, as in "
            'Config(tp_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}), or leave '
            f"tensor_parallel out. {OTHER_SPLITS}"
        )
    parts = dict(_named_parts(model))
    bare = {name: bare_name(_PEFT_COPY.sub("", name)) for name in parts}
    found: dict[int, tuple[tuple[Any, ...], Entry]] = {}
    for number, (pattern, written) in enumerate(plan.items()):
        if written == _NO_STYLE:
            continue
        if (style := _SYNONYMS.get(written, written)) not in STYLES:
            raise ConfigError(
                f"{pattern!r} has the style {written!r}, and Shoal knows {', '.join(STYLES)}. "
                "Give a plan of those as Config(tp_plan=...)."
            )
        expression = re.compile("([^.]+)".join(map(re.escape, pattern.split("*"))))
        matches = {name: match for name in parts if (match := expression.fullmatch(bare[name]))}
        if not matches and given is not None:
            raise ConfigError(f"tp_plan has {pattern!r}, and the model has no such module.")
        for name, match in matches.items():
            order = match.groups(), _PEFT_COPY.findall(name), number
            found[id(parts[name])] = order, Entry(name, parts[name], style)
    return [entry for _, entry in sorted(found.values(), key=lambda each: each[0])]


def copies_of(module: nn.Module) -> list[Any]:
    """For `modules_to_save`, PEFT keeps the original beside a trained copy for each adapter."""
    children: dict[str, Any] = dict(module.named_children())
    if "modules_to_save" not in children:
        return [module]
    return [children["original_module"], *children["modules_to_save"].values()]


def _named_parts(model: nn.Module) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    """Its parameters and modules. A module that PEFT has wrapped goes by its wrapper."""
    for name, module in model.named_modules():
        if not name.endswith(("base_layer", *_PEFT_COPY.findall(name))):
            yield name, module
    yield from model.named_parameters()


def _find_plan(model: nn.Module) -> dict[str, str]:
    path, pretrained = find_pretrained(model) or ("", model)
    plan = _with_rows_last(getattr(pretrained, "tp_plan", None) or {})
    if own := _BUILTIN_PLANS.get(getattr(getattr(pretrained, "config", None), "model_type", "")):
        base = "" if pretrained.base_model is pretrained else f"{pretrained.base_model_prefix}."
        plan = {base + pattern: style for pattern, style in own.items()}
        plan["lm_head"] = "colwise_gather_output"
    if not any("*" in pattern for pattern in plan) and hasattr(pretrained, "config"):
        return {}  # It would split only the head.
    # `experts.py` slices the experts.
    kept = {pattern: style for pattern, style in plan.items() if ".experts" not in pattern}
    kept |= _without_sparse_regions(pretrained, kept)
    return {bare_name(f"{path}.{pattern}".lstrip(".")): style for pattern, style in kept.items()}


def _with_rows_last(plan: dict[str, str]) -> dict[str, str]:
    """Order means nothing to Transformers, which may list a module's gate after its output."""
    parents = [pattern.rpartition(".")[0] for pattern in plan]

    def place(pattern: str) -> tuple[int, bool]:
        return parents.index(pattern.rpartition(".")[0]), plan[pattern] == "rowwise"

    return {pattern: plan[pattern] for pattern in sorted(plan, key=place)}


def _without_sparse_regions(model: nn.Module, plan: dict[str, str]) -> dict[str, str]:
    """Gemma 3n drops the features that are small among all of a token's, so it needs them all."""
    if not any(vars(module).get("activation_sparsity") for module in model.modules()):
        return {}
    whole = dict(zip(("colwise", "rowwise"), _STANDALONE_STYLES, strict=True))
    return {key: whole.get(style, style) for key, style in plan.items() if ".mlp." in key}
