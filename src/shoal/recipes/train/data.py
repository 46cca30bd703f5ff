"""Prepares a run's data in the cache, checks it against the model, and says what it found."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from shoal._utils.formatting import describe_count, describe_names, printable
from shoal.errors import ConfigError
from shoal.recipes.datasets import corpus
from shoal.recipes.datasets.cache import Cache, default_folder
from shoal.recipes.datasets.chat_template import PLAIN
from shoal.recipes.datasets.samples import Limits, Samples, cut_samples
from shoal.recipes.datasets.sources import Source
from shoal.recipes.datasets.splits import Dataset, Mixture, split
from shoal.recipes.train import migration
from shoal.recipes.train.progress import say, showing_tokenisation
from shoal.recipes.train.recipe import TEXT_LENGTH, DataRequest, Recipe

_MAX_HELD_OUT = 64


@dataclass(frozen=True)
class Data:
    """Entries of the cache, as the launcher hands them to its ranks."""

    folders: list[str]  # One for each weight, or else one.
    weights: list[float] | None
    held_out: str | int  # An entry of its own, or how many samples to set aside from the others.
    seed: int
    joined_length: int | None = None  # See `migration.py`.

    def write(self, folder: Path) -> None:
        (folder / "data.json").write_text(json.dumps(asdict(self)))

    @staticmethod
    def read(folder: Path) -> "Data":
        return Data(**json.loads((folder / "data.json").read_text()))

    @cached_property
    def sources(self) -> list[Samples]:
        return [Samples(Path(folder)) for folder in self.folders]

    @cached_property
    def splits(self) -> tuple[Mixture, Mixture]:
        """The samples to train on, and those held out."""
        sources: Sequence[Dataset] = self.sources
        if self.joined_length:
            sources = [migration.JoinedSamples(each, self.joined_length) for each in self.sources]
        if isinstance(self.held_out, int):
            return split(sources, self.weights, self.held_out, self.seed)
        own = [Samples(Path(self.held_out))]
        return split(sources, self.weights, 0, 0)[0], split(own, None, 0, 0)[0]

    def digest(self, with_held_out: bool) -> str:
        if self.joined_length:
            return migration.digest_as_before(self.splits[0])
        held_out = self.held_out
        if isinstance(held_out, str):
            held_out = Samples(Path(held_out)).digest if with_held_out else 0
        parts = [[each.digest for each in self.sources], self.splits[0].counts, held_out]
        return xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())


def prepare_data(
    request: DataRequest,
    recipe: Recipe,
    tokenizer: Any,
    meta_models: Sequence[Any],
    joins_texts: bool,
) -> Data:
    """It gives the tokenizer a chat template if the data needs one."""
    cache, had_template = Cache(request.cache or default_folder()), bool(tokenizer.chat_template)
    most = _count_positions(meta_models)
    limits = _find_limits(recipe, most)
    options = corpus.Options(
        request.schema,
        tells_answers=recipe.objective == "distill" and not recipe.teacher,
        skips_bad_rows=request.skips_bad_rows,
        horizon=limits.longest if limits.truncates else None,
    )

    def prepare(sources: Sequence[Source]) -> Samples:
        name = printable(sources[0].name)
        name += f" and {describe_count(len(sources) - 1, 'more file')}" * (len(sources) > 1)
        with showing_tokenisation(name) as show:
            tokens = corpus.tokenise(sources, tokenizer, options, cache, show)
        tokenizer.chat_template = tokenizer.chat_template if had_template else None
        samples = Samples(cut_samples(tokens, limits, cache))
        _check_samples(name, samples, recipe, limits, most)
        _check_vocabulary(samples, meta_models, recipe)
        say(_describe(name, samples))
        return samples

    groups = request.sources if request.weights else [[s for each in request.sources for s in each]]
    training = list(map(prepare, groups))
    evaluation = [prepare(request.held_out)] if request.held_out else []
    _check_options_were_used(request, [*training, *evaluation])
    if not had_template and any(each.summary.has_chats for each in (*training, *evaluation)):
        warnings.warn("The model has no chat template, so it gets a plain one.", stacklevel=1)
        tokenizer.chat_template = PLAIN

    folders = [str(each.folder) for each in training]
    data = Data(
        folders, request.weights, 0, recipe.seed, limits.text_length if joins_texts else None
    )
    if evaluation:
        return replace(data, held_out=str(evaluation[0].folder))
    usual = min(len(replace(data, weights=None).splits[0]) // 20, _MAX_HELD_OUT)
    return replace(data, held_out=usual if request.eval_samples is None else request.eval_samples)


def _count_positions(meta_models: Sequence[Any]) -> int | None:
    configs = (model.config.get_text_config() for model in meta_models)
    counts = (getattr(config, "max_position_embeddings", None) or 0 for config in configs)
    return min((count for count in counts if count > 0), default=None)


def _find_limits(recipe: Recipe, most: int | None) -> Limits:
    asked = recipe.sequence_length
    if asked and most and most < asked:
        raise ConfigError(f"{recipe.model} takes {most} tokens at most. Lower --seq-len.")
    limit = asked or most
    length = asked or min(TEXT_LENGTH, limit or TEXT_LENGTH)
    if limit and recipe.generates and (limit := limit - recipe.max_new_tokens) < 1:
        raise ConfigError(
            f"A sample may have {asked or most} tokens, which leaves none for the prompt. Lower "
            f"--max-new-tokens, which is {recipe.max_new_tokens}."
        )
    return Limits(length, limit, recipe.truncate)


def _check_samples(
    name: str, samples: Samples, recipe: Recipe, limits: Limits, most: int | None
) -> None:
    statistics, summary = samples.statistics, samples.summary
    if summary.bad_rows:
        examples = "".join(f"\n  {printable(fault)}" for fault in summary.faults)
        rows = describe_count(summary.bad_rows, "bad row")
        warnings.warn(f"--skip-bad-rows left out {rows}, such as:{examples}", stacklevel=1)
    if statistics.too_long and not limits.truncates:
        tokens, origin = statistics.longest_row
        others = f" So are {statistics.too_long - 1:,} more." * (statistics.too_long > 1)
        remedy = "Raise --seq-len or leave it out"
        if recipe.sequence_length in (None, most):
            remedy = f"{recipe.model} takes no more, so split what is too long"
        if recipe.generates:
            remedy = f"That leaves room for --max-new-tokens. Lower that. {remedy}"
        raise ConfigError(
            f"{origin}: this row has {tokens} tokens, which is over the limit of {limits.longest}."
            f"{others} {remedy}, or give --truncate to drop the rest."
        )
    if statistics.too_long:
        rows, lost = describe_count(statistics.too_long, "row"), statistics.dropped_targets
        warnings.warn(
            f"--truncate left out {rows} whose prompt has over {limits.longest} tokens."
            if recipe.generates
            else f"--truncate cut {rows} at {limits.longest} tokens, which drops "
            f"{lost + summary.dropped_tokens:,} tokens of their replies.",
            stacklevel=1,
        )
    if not len(samples):
        within = f" in its first {limits.longest} tokens" * bool(statistics.too_long)
        raise ConfigError(f"{name} has no text to train on{within}.")
    if summary.empty_sources:
        names = describe_names(summary.empty_sources)
        warnings.warn(f"There is no text to train on in {names}.", stacklevel=1)


def _check_vocabulary(samples: Samples, meta_models: Sequence[Any], recipe: Recipe) -> None:
    rows = min(len(model.get_input_embeddings().weight) for model in meta_models)
    highest, origin = samples.summary.highest_token
    if highest >= rows:
        raise ConfigError(
            f"{origin} has token {highest}, and the vocabulary of {recipe.model} has {rows}. "
            "Use the model's own tokenizer."
        )


def _check_options_were_used(request: DataRequest, prepared: Sequence[Samples]) -> None:
    schema, total = request.schema, corpus.Summary()
    for samples in prepared:
        total.add(samples.summary)
    used = {name.strip().lower() for name, is_used in total.columns.items() if is_used}
    columns = describe_names(total.columns, 12) or "none"
    for name, column in schema.renamed.items():
        if column.strip().lower() not in used:
            raise ConfigError(
                f"--columns {name}={column} has no effect. The data has the columns {columns}, and "
                f"was read as {' and '.join(total.layouts)}."
            )
    if schema.layout and schema.layout not in total.layouts:
        raise ConfigError(f"No row has --layout {schema.layout}. The columns are {columns}.")


def _describe(name: str, samples: Samples) -> str:
    summary = samples.summary
    rows = " and ".join(
        f"{describe_count(count, 'row')} as {layout}" for layout, count in summary.layouts.items()
    )
    how = f" ({summary.plain_rows:,} without a chat template)" * bool(summary.plain_rows)
    unused = [column[:40] for column, is_used in summary.columns.items() if not is_used]
    rest = f" Columns not used: {describe_names(unused, 8)}." * bool(unused)
    return f"Read {name}: {rows}{how}, with {samples.statistics.tokens:,} tokens.{rest}"
