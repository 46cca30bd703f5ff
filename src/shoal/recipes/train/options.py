"""Checks the options of `shoal train` against one another, and fills in their defaults."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from shoal.errors import ConfigError
from shoal.recipes.datasets import sources
from shoal.recipes.datasets.layouts import Schema
from shoal.recipes.objectives.rewards import split_name
from shoal.recipes.train.recipe import LAYOUT, DataRequest, Recipe
from shoal.recipes.train.recipe_file import format_recipe

# The options that only some objectives have, with their defaults. `lr` is without and with LoRA.
_SAMPLING = {"max_new_tokens": 256, "temperature": 1.0}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": {"from_scratch": False},
    "dpo": {"beta": 0.1},
    "grpo": {"beta": 0.0, "reward": (), "group_size": 8, **_SAMPLING},
    "distill": {"teacher": None, "divergence": "reverse-kl", "group_size": 1, **_SAMPLING},
}
_RATES = {"sft": (5e-5, 3e-4), "dpo": (1e-6, 1e-5), "grpo": (1e-6, 1e-5), "distill": (1e-5, 1e-4)}
_RATE_FROM_SCRATCH = 6e-4
_EXCLUSIVE = [("steps", "epochs"), ("eval_data", "eval_samples"), ("from_scratch", "lora_rank")]
# They say where and how a run goes, and another job would need others.
_OF_THE_JOB = {
    "recipe",
    "preview",
    "ranks",
    "hosts",
    "address",
    "restarts",
    "min_hosts",
    "survive",
    "cache",
}


def _spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class Options:
    def __init__(self, values: Mapping[str, Any], given: Mapping[str, str]) -> None:
        """`given` has those that the user set, each with click's name for where."""
        self._values = v = SimpleNamespace(**values)
        self._given = {name for name in given if values[name] not in (None, (), [])}
        self.typed = set(map(_spelled, self._given))
        for first, second in _EXCLUSIVE:
            self._keep_one(first, second, given)
        training = [sources.find_sources(each, sources.TRAINING_SPLITS) for each in v.data or ()]
        held_out = [
            sources.find_sources(each, sources.HELD_OUT_SPLITS) for each in v.eval_data or ()
        ]
        training = training or [[sources.python_documentation()]]
        schema = Schema("sft", v.layout, self._map_columns())
        v.objective = v.objective or self._infer_objective(schema, training[0][0])
        (schema := Schema(v.objective, schema.layout, schema.renamed)).check()
        self._fill_in()
        self._check()
        self.request = DataRequest(
            sources=training,
            weights=list(v.mix) if v.mix else None,
            held_out=[source for each in held_out for source in each],
            eval_samples=v.eval_samples,
            schema=schema,
            skips_bad_rows=v.skip_bad_rows,
            cache=Path(v.cache).expanduser() if v.cache else None,
        )
        self.recipe = self._make_recipe()

    def format(self, planned: Mapping[str, int]) -> str:
        """As a recipe file. Beside a DeepSpeed config, a default would count as typed."""
        values = {**vars(self._values), **planned}
        for name in ("model", "tokenizer", "teacher", "config"):
            if values[name] and os.path.exists(values[name]):
                values[name] = os.path.abspath(values[name])
        values["output"] = os.path.abspath(values["output"])
        values |= {n: list(map(sources.absolute, values[n] or ())) for n in ("data", "eval_data")}
        functions = map(split_name, values["reward"] or ())
        values["reward"] = [f"{path.absolute()}:{name}" for path, name in functions]
        kept = (
            {*self._given, *planned, "objective", "output"} if values["config"] else values.keys()
        )
        return format_recipe(
            {
                _spelled(name)[2:]: list(value) if isinstance(value, tuple) else value
                for name, value in sorted(values.items())
                if name in kept - _OF_THE_JOB and value not in (None, (), [])
                if value is not False or name == "pack"
            }
        )

    def _keep_one(self, first: str, second: str, given: Mapping[str, str]) -> None:
        """The command line overrides a recipe."""
        values = vars(self._values)
        if not (values[first] and values[second] is not None):
            return
        if given[first] == given[second]:
            raise ConfigError(f"Give {_spelled(first)} or {_spelled(second)}, not both.")
        values[first if given[first] == "DEFAULT_MAP" else second] = None

    def _map_columns(self) -> dict[str, str]:
        v = self._values
        pairs = [
            *(v.columns or ()),
            *[f"text={v.text_field}"] * (v.text_field not in (None, "text")),
        ]
        if pairs and not (v.data or v.eval_data):
            raise ConfigError("--columns and --text-field are for --data, and none was given.")
        renamed = {}
        for name, _, column in (pair.partition("=") for pair in pairs):
            if not column or name.strip().lower() in renamed:
                raise ConfigError(
                    f"--columns takes NAME=COLUMN once for each name, and got {name!r}. Such as: "
                    "--columns instruction=question output=answer"
                )
            renamed[name.strip().lower()] = column
        return renamed

    def _infer_objective(self, schema: Schema, source: sources.Source) -> str:
        if self._values.reward:
            return "grpo"
        if self._values.teacher:
            return "distill"
        row = next(source.read(schema.is_column), None)
        try:
            return "dpo" if row and schema.is_preference(row.record) else "sft"
        except ConfigError as error:
            raise ConfigError(f"{source.name}:{row and row.number}: {error}") from None

    def _fill_in(self) -> None:
        v, values = self._values, vars(self._values)
        own = _DEFAULTS[v.objective]
        for name in {name for each in _DEFAULTS.values() for name in each} - own.keys():
            if values[name] not in (None, (), []) and values[name] is not False:
                takers = " or ".join(each for each in _DEFAULTS if name in _DEFAULTS[each])
                raise ConfigError(
                    f"{_spelled(name)} is for --objective {takers}, and not for {v.objective}."
                )
        values.update({name: default for name, default in own.items() if values[name] is None})
        if v.lr is None:
            v.lr = _RATE_FROM_SCRATCH if v.from_scratch else _RATES[v.objective][bool(v.lora_rank)]
        v.output = str(
            v.output or Path("runs") / Path(v.model).resolve().name.removesuffix(".json")
        )

    def _check(self) -> None:
        v = self._values
        for name in ("stage", "offload") if v.config else ():
            if name in self._given:
                raise ConfigError(
                    f"With --config, its zero_optimization takes the place of --{name}."
                )
        if v.quantize and not v.lora_rank:
            raise ConfigError(
                "A quantised weight cannot be trained, so --quantize needs --lora-rank."
            )
        if v.objective != "sft" and not v.data:
            raise ConfigError(f"--objective {v.objective} needs --data.")
        if v.objective == "grpo" and not v.reward:
            raise ConfigError("--objective grpo needs a reward function. Give --reward FILE.py.")
        if v.objective == "grpo" and v.group_size < 2:
            raise ConfigError(
                "GRPO compares a prompt's completions, so --group-size must be 2 or more."
            )
        if v.objective == "dpo" and not v.beta:
            raise ConfigError("DPO learns nothing with --beta 0. Give more, such as 0.1.")
        if v.temperature is not None and v.temperature < 1e-4:
            raise ConfigError("Completions are sampled, so --temperature must be at least 0.0001.")
        if v.mix and len(v.mix) != len(v.data or ()):
            raise ConfigError(
                f"--mix has {len(v.mix)} weights, and --data has {len(v.data or ())} entries. A "
                "pattern in quotes is one entry."
            )
        if v.mix and not (all(map(math.isfinite, v.mix)) and 0 < max(v.mix) <= 1e6 * min(v.mix)):
            raise ConfigError(
                "--mix takes weights above 0, of which none is a million times another."
            )

    def _make_recipe(self) -> Recipe:
        v = self._values
        generates = v.max_new_tokens is not None
        own = {
            "epochs": v.epochs or 1,
            "micro_batch_size": v.micro_batch_size or 1,
            "chooses_micro_batch_size": not (v.micro_batch_size or v.config or generates),
            "stage": 3 if v.stage is None else v.stage,
            "offload": v.offload or "none",
            "pipeline_schedule": v.pipeline_schedule or "1f1b",
            "open_options": [name for name in LAYOUT if name not in self._given],
            "packs": v.pack,
            "sequence_length": v.seq_len,
            "learning_rate": v.lr,
            "clip_norm": v.clip_norm or None,
            "beta": v.beta or 0.0,
            "rewards": list(v.reward or ()),
            "group_size": v.group_size or 1,
            "max_new_tokens": v.max_new_tokens or 0,
            "temperature": v.temperature or 1.0,
        }
        # `data` and `config` name other things there, which the launcher fills in.
        alike = Recipe.__annotations__.keys() & vars(v).keys() - {"data", "config"}
        return Recipe(**{name: vars(v)[name] for name in alike} | own)
