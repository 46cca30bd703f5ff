"""`--preview`: a few samples as the model will see them, and what the run would take."""

import itertools
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from rich.text import Text

from shoal._utils.formatting import printable
from shoal.recipes.datasets.encoder import Tokens, count_targets, token_ids
from shoal.recipes.datasets.samples import Sample
from shoal.recipes.train.data import Data
from shoal.recipes.train.progress import say
from shoal.recipes.train.recipe import Recipe

_SAMPLES, _SEQUENCES, _CHARACTERS = 3, 4, 600  # The most of each that is shown.
_SIDES = {"dpo": ("chosen", "rejected"), "distill": ("prompt", "the teacher's prompt")}


def show_preview(data: Data, recipe: Recipe, tokenizer: Any, seconds: float, memory: str) -> None:
    say("\nTrained tokens are between ⟦ and ⟧." if not recipe.generates else "")
    for samples in data.sources:
        count = min(len(samples), max(_SAMPLES // len(data.sources), 1))
        for number in range(count):
            for line in _show_sample(samples[number * len(samples) // count], recipe, tokenizer):
                say(line)
    lengths = sum((each.statistics.lengths for each in data.sources), Counter[int]())
    shares = {"shortest": 0, "median": 0.5, "95th percentile": 0.95, "longest": 1}
    listed = ", ".join(f"{name} {_quantile(lengths, share):,}" for name, share in shares.items())
    say(f"\nLengths in tokens: {listed}.")
    if not recipe.generates:
        targets = sum(each.statistics.targets for each in data.sources)
        tokens = sum(each.statistics.tokens for each in data.sources)
        say(f"Trained tokens: {targets:,} of {tokens:,} ({targets / tokens:.0%}).")
    bound = ", if every completion has --max-new-tokens" * recipe.generates
    say(f"Estimated time: {timedelta(seconds=round(seconds))}{bound}.")
    say(f"Estimated memory: {memory}.")


def _show_sample(sample: Sample, recipe: Recipe, tokenizer: Any) -> Iterator[Text]:
    names = _SIDES.get(recipe.objective, ("prompt" * recipe.generates, ""))
    for name, sequences in zip(names, (sample.sequences, sample.paired), strict=True):
        for number, sequence in enumerate(sequences[:_SEQUENCES]):
            title = "the next in that sample" if number else printable(sample.origin)
            title += f", {name}" * bool(name)
            trained = f", {count_targets(sequence):,} trained" * (not recipe.generates)
            yield Text(f"\n--- {title}: {len(sequence):,} tokens{trained}", style="bold")
            yield _mark(sequence, tokenizer)


def _mark(sequence: Tokens, tokenizer: Any) -> Text:
    is_trained = (sequence >= 0).tolist()
    is_trained[0] = False
    marked, start = Text(), 0
    for trains, run in itertools.groupby(is_trained):
        stop = start + len(list(run))
        text = tokenizer.decode(token_ids(sequence[start:stop]).tolist())
        if len(text) > _CHARACTERS:
            text = f"{text[: _CHARACTERS // 2]} […] {text[-_CHARACTERS // 2 :]}"
        text = "\n".join(map(printable, text.split("\n")))
        marked.append(f"⟦{text}⟧" if trains else text, style="green" if trains else "dim")
        start = stop
    return marked


def _quantile(lengths: Counter[int], share: float) -> int:
    ordered = sorted(lengths)
    totals = itertools.accumulate(lengths[length] for length in ordered)
    return next(
        n for n, total in zip(ordered, totals, strict=True) if total >= share * lengths.total()
    )
