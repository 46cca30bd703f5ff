"""Fine-tunes a causal language model: checks and prepares everything once, then starts ranks."""

import random
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal.checkpoint.format.commit import remove_checkpoints
from shoal.comm.mesh import check_degrees
from shoal.errors import ConfigError
from shoal.hf import pretrained
from shoal.launch.launcher import launch, ranks_for_gpus
from shoal.launch.outcome import Outcome
from shoal.launch.rendezvous import Rendezvous
from shoal.optim.optimizers import Optimizers
from shoal.recipes.datasets.documents import Document
from shoal.recipes.datasets.samples import Sample, SampleMaker, TooLong, save_samples
from shoal.recipes.train import fallback, train_rank
from shoal.recipes.train.checkpoints import STOP_SIGNALS, digest_samples, refuse_other_run
from shoal.recipes.train.deepspeed_config import ConfigResolver
from shoal.recipes.train.output import Output
from shoal.recipes.train.recipe import TEXT_LENGTH, Recipe
from shoal.sharding.model_scan import scan_model
from shoal.sharding.shared.placement import memory_needs
from shoal.system import devices
from shoal.system.cores import find_cores
from shoal.system.memory import require_memory

_MAX_DEFAULT_RANKS = 8  # Each has activations of its own, so more is the user's choice.
_MAX_HELD_OUT = 64


def finetune(
    recipe: Recipe,
    resolver: ConfigResolver | None,
    documents: Sequence[Document],
    held_out: Sequence[Document] | int | None,
    ranks: int | None,
    threads: int | None,
    rendezvous: Rendezvous,
    say: Callable[[str], None],
) -> Outcome:
    """`held_out` is documents of its own, or how many samples to set aside from the others."""
    recipe = resolver.apply(recipe) if resolver else recipe
    train_rank.make_config(recipe)
    tokenizer = pretrained.load_tokenizer(recipe.model)
    meta_model = train_rank.build_model(recipe, with_weights=False)
    needs = _check_memory(meta_model, recipe, rendezvous.hosts)
    training, evaluation, stops = _make_samples(recipe, tokenizer, meta_model, documents, held_out)
    _check_vocabulary(meta_model, [*training, *evaluation], recipe)

    def sized(all_ranks: int) -> Recipe:
        return resolver.apply_batch(recipe, all_ranks) if resolver else recipe

    fewest = recipe.fewest_ranks * (
        1 if rendezvous.hosts % recipe.replicas == 0 else recipe.replicas
    )
    for_split = -(-fewest // rendezvous.hosts) if fewest > 1 else None
    ranks = ranks or ranks_for_gpus(rendezvous) or for_split
    ranks = ranks or _choose_ranks(sized, threads, rendezvous.hosts)
    if rendezvous.hosts == 1:  # Other hosts may have other counts.
        check_degrees(train_rank.make_config(recipe), ranks)
    recipe = sized(ranks * rendezvous.hosts)
    steps = recipe.count_steps(len(training))
    if resolver:
        recipe = resolver.apply_replicas(recipe, ranks * rendezvous.hosts)
        recipe = resolver.apply_length(recipe, steps)
        train_rank.make_scheduler(train_rank.make_optimizer(meta_model, recipe), recipe, steps)
        resolver.settings.warn_of_unused_keys()
    _check_plan(recipe, ranks * rendezvous.hosts // recipe.replica_size, steps, len(evaluation))

    recipe = replace(recipe, data=digest_samples(training), stop_tokens=stops)

    # Every host prepares the same data. Only the first, which has rank 0, writes the result.
    output = Output(recipe.output) if rendezvous.is_first else None
    lease = output.leased(needs["weights"]) if output else nullcontext()
    with lease, tempfile.TemporaryDirectory(prefix="shoal-") as name:
        weights = pretrained.fetch_weights(recipe.model)
        if pretrained.supports_sharded_load(weights, meta_model):
            recipe = replace(recipe, weights=str(weights))
        elif rendezvous.hosts > 1 or devices.count():
            warnings.warn(
                f"{recipe.model} is quantised, so rank 0 needs memory for the whole model at the "
                "start and at the end.",
                stacklevel=1,
            )
        recipe = replace(recipe, initial_weights=pretrained.digest_weights(weights))
        refuse_other_run(Output(recipe.output).checkpoints, recipe)
        folder = Path(name)
        recipe.write(folder)
        save_samples(training, folder / "training")
        save_samples(evaluation, folder / "held-out")
        tokenizer.save_pretrained(folder / "tokenizer")
        trained = sum(p.numel() for p in meta_model.parameters() if p.requires_grad)
        where = f" of each of {rendezvous.hosts} hosts" if rendezvous.hosts > 1 else ""
        say(
            f"Training {trained:,} parameters of {recipe.model} on {_count(ranks, 'rank')}{where}: "
            f"{_count(steps, 'step')} over {_count(len(training), 'sample')}, with "
            f"{len(evaluation):,} held out."
        )
        if output:
            tokenizer.save_pretrained(output.staging)
            if output.has_model:
                say(f"The model in {output.folder} is replaced only once this run has succeeded.")
            output.mark_as_ours()
        program = train_rank.__name__
        outcome = launch(program, [name], ranks, rendezvous, is_module=True, threads=threads)
        fallback.remove_empty_folders(recipe)
        # A signal that comes after the last step stops nothing.
        if not output or not output.is_published:
            return outcome
        fallbacks = filter(fallback.is_owned, fallback.list_folders(recipe))
        for root in (output.checkpoints, *fallbacks):
            remove_checkpoints(root)
    say(f"Saved the model and metrics.jsonl in {output.folder}")
    return Outcome(0) if outcome.exit_code - 128 in STOP_SIGNALS else outcome


def _make_samples(
    recipe: Recipe,
    tokenizer: Any,
    meta_model: Any,
    documents: Sequence[Document],
    held_out: Sequence[Document] | int | None,
) -> tuple[list[Sample], list[Sample], list[int]]:
    """Returns the training samples, the evaluation samples, and the stop tokens in them."""
    asked = recipe.sequence_length
    longest = getattr(meta_model.config.get_text_config(), "max_position_embeddings", None) or 0
    if asked and 0 < longest < asked:
        raise ConfigError(f"{recipe.model} takes {longest} tokens at most. Lower --seq-len.")
    limit = asked or (longest if longest > 0 else None)
    length = asked or min(TEXT_LENGTH, limit or TEXT_LENGTH)
    maker = SampleMaker(tokenizer, length, limit, recipe.truncate)
    try:
        training = maker.make(documents)
        stops = sorted(maker.stop_tokens)
        if isinstance(held_out, int | None):
            return *_hold_out(training, held_out, recipe.seed), stops
        return training, maker.make(held_out), stops
    except TooLong as error:
        remedy = (
            f"{recipe.model} takes no more, so split what is too long"
            if limit == longest
            else "Raise --seq-len or leave it out"
        )
        raise ConfigError(f"{error} {remedy}, or give --truncate to drop the rest.") from None


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _check_plan(recipe: Recipe, ranks: int, steps: int, held_out: int) -> None:
    if recipe.eval_every and not held_out:
        raise ConfigError(
            "--eval-every has nothing to evaluate. Give --eval-samples or --eval-data."
        )
    if Path(recipe.model).resolve() == Path(recipe.output).resolve():
        raise ConfigError(f"The result would replace {recipe.model} itself. Give another --output.")
    if (recipe.warmup_steps or 0) >= steps:
        warnings.warn(f"The run ends in its warm-up, after {_count(steps, 'step')}.", stacklevel=2)
    if ranks > recipe.micro_batches:
        warnings.warn(
            f"Only {recipe.micro_batches} of the {ranks} ranks will get a micro-batch. Raise "
            "--batch-size, or lower --micro-batch-size or -n.",
            stacklevel=2,
        )


def _check_memory(meta_model: Any, recipe: Recipe, hosts: int) -> dict[str, int]:
    wrappers = Optimizers(train_rank.make_optimizer(meta_model, recipe), None).wrappers
    needs = memory_needs(scan_model(meta_model, wrappers, recipe.precision))
    if train_rank.make_config(recipe).offload:
        del needs["optimizer state"]
    if not devices.count():  # The ranks look at their GPUs themselves.
        ours = {purpose: size // hosts for purpose, size in needs.items()}
        require_memory(ours, "Try --lora-rank 16 with --precision bf16, or a smaller model.")
    return needs


def _check_vocabulary(meta_model: Any, samples: list[Sample], recipe: Recipe) -> None:
    rows = len(meta_model.get_input_embeddings().weight)
    if (highest := max(int(sample[0].max()) for sample in samples)) >= rows:
        raise ConfigError(
            f"The tokenizer of {recipe.model} gives token {highest}, and its model has {rows}. "
            "Put the model's own tokenizer in its folder."
        )


def _hold_out(
    samples: list[Sample], count: int | None, seed: int
) -> tuple[list[Sample], list[Sample]]:
    if count is None:
        count = min(len(samples) // 20, _MAX_HELD_OUT)
    if count >= len(samples):
        raise ConfigError(
            f"--eval-samples {count} leaves nothing to train on, as the data makes {len(samples)} "
            "samples. Lower it, or give more data."
        )
    aside = set(random.Random(seed).sample(range(len(samples)), count))
    kept = [sample for index, sample in enumerate(samples) if index not in aside]
    return kept, [samples[index] for index in sorted(aside)]


def _choose_ranks(sized: Callable[[int], Recipe], threads: int | None, hosts: int) -> int:
    """The most ranks that all get equal work, and leave few cores idle."""
    cores = max(1, find_cores().usable // (threads or 1))
    for ranks in range(min(cores, _MAX_DEFAULT_RANKS), 1, -1):
        with suppress(ConfigError):  # A config's batch may not suit so many.
            is_even = sized(ranks * hosts).micro_batches % (ranks * hosts) == 0
            if is_even and cores % ranks <= cores // 8:
                return ranks
    return 1
