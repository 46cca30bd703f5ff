"""The launcher of `shoal train`: it checks and prepares everything once, then starts the ranks."""

import math
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from shoal._utils.formatting import describe_bytes, describe_count, describe_needs
from shoal.checkpoint.format.commit import remove_checkpoints
from shoal.comm.mesh import check_degrees
from shoal.errors import ConfigError
from shoal.hf import pretrained
from shoal.launch.launcher import launch, ranks_for_gpus
from shoal.launch.outcome import Outcome
from shoal.launch.rendezvous import Rendezvous
from shoal.optim.optimizers import Optimizers
from shoal.recipes.objectives.rewards import Rewards, digest_rewards
from shoal.recipes.train import fallback, migration, models
from shoal.recipes.train.checkpoints import (
    STOP_SIGNALS,
    refuse_other_run,
    rescued_identity,
    saved_identity,
)
from shoal.recipes.train.data import Data, prepare_data
from shoal.recipes.train.deepspeed_config import ConfigResolver
from shoal.recipes.train.layout import RunPlanner, agree_on_changes, spell_options
from shoal.recipes.train.output import PUBLISHED, Output
from shoal.recipes.train.preview import show_preview
from shoal.recipes.train.progress import say
from shoal.recipes.train.recipe import DECIDE_THE_BITS, PLANNED, TEXT_LENGTH, DataRequest, Recipe
from shoal.sharding.model_scan import as_stored, scan_model
from shoal.sharding.shared.placement import memory_needs
from shoal.system import devices
from shoal.system.cores import find_cores
from shoal.system.memory import available_memory

_RANK_PROGRAM = "shoal.recipes.train.train_rank"
_MAX_DEFAULT_RANKS = 8  # Each has activations of its own, so more is the user's choice.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 512, 2048  # From which a pass runs at nearly full speed.


@dataclass(frozen=True)
class Job:
    """Where a run trains."""

    ranks: int | None  # On this host.
    threads: int | None
    rendezvous: Rendezvous


@dataclass(frozen=True)
class _Plan:
    recipe: Recipe
    data: Data
    tokenizer: Any
    meta_models: list[Any]  # The trained one, and then any that is frozen.
    needs: dict[str, int]  # Their bytes, by purpose.
    planner: RunPlanner
    ranks: int
    summary: str


def preview(
    recipe: Recipe, resolver: ConfigResolver | None, request: DataRequest, job: Job
) -> None:
    plan = _make_plan(recipe, resolver, request, job, is_preview=True)
    training, held_out = plan.data.splits
    steps = plan.recipe.count_steps(len(training))
    estimate = plan.planner.estimate(plan.recipe, steps, len(held_out))
    show_preview(plan.data, plan.recipe, plan.tokenizer, *estimate)
    say(f"Without --preview, this trains {plan.summary}")


def finetune(
    recipe: Recipe,
    resolver: ConfigResolver | None,
    request: DataRequest,
    job: Job,
    format_options: Callable[[Mapping[str, int]], str],
) -> Outcome:
    """`format_options` makes the recipe file for the result, given the planner's choices."""
    plan = _make_plan(recipe, resolver, request, job, is_preview=False)
    # Every host prepares the same data. The one that has rank 0 writes the result. That is the
    # first, unless the job may lose it.
    output = Output(recipe.output)
    is_writer = job.rendezvous.is_first or job.rendezvous.survives
    if is_writer and not job.rendezvous.is_first:
        output.check(plan.needs["weights"])
    lease = output.leased(plan.needs["weights"]) if job.rendezvous.is_first else nullcontext()
    with lease, tempfile.TemporaryDirectory(prefix="shoal-") as name:
        recipe = _find_weights(plan, job)
        refuse_other_run(Output(recipe.output).checkpoints, recipe)
        folder = Path(name)
        recipe.write(folder)
        plan.data.write(folder)
        plan.tokenizer.save_pretrained(folder / "tokenizer")
        say(f"Training {plan.summary}")
        if is_writer:
            chosen = {name: getattr(recipe, name) for name in recipe.planned or ()}
            (folder / "recipe.yaml").write_text(format_options(chosen), "utf-8")
            if output.has_model:
                say(f"The model in {output.folder} is replaced only once this run has succeeded.")
            output.mark_as_ours()
        outcome = launch(
            _RANK_PROGRAM, [name], plan.ranks, job.rendezvous, is_module=True, threads=job.threads
        )
        fallback.remove_empty_folders(recipe)
        if outcome.is_out_of_memory:
            advice = plan.planner.explain_failure(recipe)
            outcome = replace(outcome, explanation=f"{outcome.explanation}\n{advice}")
        # A signal that comes after the last step stops nothing.
        if not (folder / PUBLISHED).exists():
            return outcome
        fallbacks = filter(fallback.is_owned, fallback.list_folders(recipe))
        for root in (output.checkpoints, output.best, *fallbacks):
            remove_checkpoints(root)
    say(f"Saved the model and metrics.jsonl in {output.folder}")
    return Outcome(0) if outcome.exit_code - 128 in STOP_SIGNALS else outcome


def _make_plan(
    recipe: Recipe,
    resolver: ConfigResolver | None,
    request: DataRequest,
    job: Job,
    is_preview: bool,
) -> _Plan:
    hosts = job.rendezvous.hosts
    recipe = resolver.apply(recipe) if resolver else recipe
    models.make_config(recipe)
    for option, name in {"--model": recipe.model, "--teacher": recipe.teacher}.items():
        if name and Path(name).resolve() == Path(recipe.output).resolve():
            raise ConfigError(f"The result would replace {option} itself. Give another --output.")
    tokenizer = _load_tokenizer(recipe)
    rewards = Rewards(recipe.rewards, tokenizer)
    meta_models = [models.build_model(recipe, with_weights=False)]
    if recipe.frozen_model:
        meta_models.append(models.build_frozen_model(recipe, with_weights=False))
    needs = _count_memory(meta_models, recipe)
    if not is_preview and not devices.count():  # The ranks look at their GPUs themselves.
        _check_memory(recipe, meta_models, needs, job)

    saved = saved_identity(Output(recipe.output).checkpoints)
    is_older = migration.is_from_before_objectives(saved)
    data = prepare_data(request, recipe, tokenizer, meta_models, joins_texts=is_older)
    training, held_out = data.splits
    rewards.check({name: None for each in data.sources for name in each.summary.passed_on})
    recipe = replace(
        recipe,
        data=data.digest(with_held_out=recipe.keep_best),
        reward_files=digest_rewards(recipe.rewards),
        stop_tokens=sorted({token for each in data.sources for token in each.summary.stop_tokens}),
    )
    if recipe.chooses_micro_batch_size and not is_older:
        recipe = replace(recipe, micro_batch_size=_choose_micro_batch_size(recipe, data, job))

    def sized(all_ranks: int) -> Recipe:
        return resolver.apply_batch(recipe, all_ranks) if resolver else recipe

    fewest = recipe.fewest_ranks * (1 if hosts % recipe.replicas == 0 else recipe.replicas)
    for_split = -(-fewest // hosts) if fewest > 1 else None
    ranks = job.ranks or ranks_for_gpus(job.rendezvous) or for_split
    ranks = ranks or _choose_ranks(sized, job.threads, hosts)
    if hosts == 1:  # Other hosts may have other counts.
        check_degrees(models.make_config(recipe), ranks)
    recipe = sized(ranks * hosts)
    steps = recipe.count_steps(len(training))
    if resolver:
        recipe = resolver.apply_replicas(recipe, ranks * hosts)
        recipe = resolver.apply_length(recipe, steps)
        models.make_scheduler(models.make_optimizer(meta_models[0], recipe), recipe, steps)
        resolver.settings.warn_of_unused_keys()
    saved = saved or rescued_identity(recipe)
    planned = (saved or {}).get(PLANNED) or {}
    recipe = recipe if resolver else _keep_planned(recipe, planned, ranks, hosts)
    planner = RunPlanner(recipe, data, meta_models, needs, ranks, job.rendezvous)
    choose = partial(planner.choose, is_resuming=saved is not None)
    changes = choose() if is_preview else agree_on_changes(choose, ranks, job.rendezvous)
    planned |= {name: changes[name] for name in DECIDE_THE_BITS if name in changes}
    recipe = replace(recipe, **changes, planned=planned or None)
    _check_plan(recipe, ranks * hosts // recipe.replica_size, steps, len(held_out))

    trained = sum(p.numel() for p in meta_models[0].parameters() if p.requires_grad)
    where = describe_count(ranks, "rank") + f" of each of {hosts} hosts" * (hosts > 1)
    summary = (
        f"{trained:,} parameters of {recipe.model} by {recipe.objective} on {where}: "
        f"{describe_count(steps, 'step')} over {describe_count(len(training), 'sample')}, with "
        f"{len(held_out):,} held out."
    )
    return _Plan(recipe, data, tokenizer, meta_models, needs, planner, ranks, summary)


def _keep_planned(recipe: Recipe, planned: Mapping[str, int], ranks: int, hosts: int) -> Recipe:
    """A run that resumes keeps the choices that decide its bits."""
    kept: dict[str, Any] = {name: planned[name] for name in recipe.open_options if name in planned}
    recipe = replace(recipe, **kept)
    if hosts == 1 and ranks % recipe.fewest_ranks:
        raise ConfigError(
            f"The unfinished run has the planner's {spell_options(kept)}, so -n must be a multiple "
            f"of {recipe.fewest_ranks}. Or type other degrees, which changes the rounding."
        )
    return recipe


def _load_tokenizer(recipe: Recipe) -> Any:
    if not (recipe.from_scratch and Path(recipe.model).is_file()):
        pretrained.check_model(recipe.model, "--model")
    elif not recipe.tokenizer:
        raise ConfigError(f"{recipe.model} is only a config, so give a --tokenizer too.")
    tokenizer = pretrained.load_tokenizer(recipe.tokenizer or recipe.model)
    if recipe.teacher:
        pretrained.check_model(recipe.teacher, "--teacher")
        ours, theirs = tokenizer.get_vocab(), pretrained.load_tokenizer(recipe.teacher).get_vocab()
        if token := next((t for t, number in ours.items() if theirs.get(t) != number), None):
            raise ConfigError(
                f"--teacher {recipe.teacher} has another tokenizer than the model, as {token!r} "
                "shows, so their predictions cannot be compared. Take one of the same family."
            )
    return tokenizer


def _find_weights(plan: _Plan, job: Job) -> Recipe:
    """Downloads them. Each rank reads its own shard from a folder, unless they are quantised."""

    def find(name: str, meta_model: Any) -> tuple[str | None, str]:
        folder = pretrained.fetch_weights(name)
        if pretrained.supports_sharded_load(folder, meta_model):
            return str(folder), pretrained.digest_weights(folder)
        if job.rendezvous.hosts > 1 or devices.count():
            warnings.warn(
                f"{name} is quantised, so rank 0 needs memory for the whole model at the start and "
                "at the end.",
                stacklevel=1,
            )
        return None, pretrained.digest_weights(folder)

    recipe, model = plan.recipe, plan.meta_models[0]
    weights, digest = (
        (None, pretrained.digest_config(model))
        if recipe.from_scratch
        else find(recipe.model, model)
    )
    recipe = replace(recipe, weights=weights, frozen_weights=weights, initial_weights=digest)
    if recipe.teacher:
        weights, digest = find(recipe.teacher, plan.meta_models[1])
        recipe = replace(recipe, frozen_weights=weights, teacher_weights=digest)
    return recipe


def _check_plan(recipe: Recipe, ranks: int, steps: int, held_out: int) -> None:
    for option, is_given in {
        "--eval-every": recipe.eval_every,
        "--keep-best": recipe.keep_best,
    }.items():
        if is_given and not held_out:
            raise ConfigError(
                f"{option} has nothing to evaluate. Give --eval-samples or --eval-data."
            )
    if (recipe.warmup_steps or 0) >= steps:
        warnings.warn(
            f"The run ends in its warm-up, after {describe_count(steps, 'step')}.", stacklevel=2
        )
    if ranks > recipe.micro_batches:
        warnings.warn(
            f"Only {recipe.micro_batches} of the {ranks} ranks will get a micro-batch. Raise "
            "--batch-size, or lower --micro-batch-size or -n.",
            stacklevel=2,
        )


def _count_memory(meta_models: list[Any], recipe: Recipe) -> dict[str, int]:
    model, optimizer = meta_models[0], models.make_optimizer(meta_models[0], recipe)
    wrappers = Optimizers(optimizer, None, recipe.optimizer_state).wrappers
    specs = scan_model(model, wrappers, recipe.precision)
    needs = memory_needs(list(as_stored(model, wrappers, specs, recipe.quantize).values()))
    for frozen in meta_models[1:]:
        name = "teacher" if recipe.objective == "distill" else "reference"
        needs[name] = memory_needs(scan_model(frozen, [], recipe.precision))["weights"]
    return needs


def _check_memory(recipe: Recipe, meta_models: list[Any], needs: dict[str, int], job: Job) -> None:
    """Refuses a model whose state cannot fit, before the data is prepared for it."""
    ours = {purpose: size // job.rendezvous.hosts for purpose, size in needs.items()}
    may_offload = recipe.config is None and "offload" in recipe.open_options
    if (offload := models.make_config(recipe).offload) and offload.weights == "disk":
        return
    if may_offload or offload:
        del ours["optimizer state"]
    if sum(ours.values()) > (available := available_memory()):
        planner = RunPlanner(recipe, None, meta_models, needs, job.ranks or 1, job.rendezvous)
        raise ConfigError(
            f"The model is too large for this host. {describe_needs(ours)}, and "
            f"{describe_bytes(available)} is available. {planner.describe_shortage()}"
        )


def _choose_micro_batch_size(recipe: Recipe, data: Data, job: Job) -> int:
    """Enough short samples to fill a pass. A power of two of micro-batches suits most ranks.

    On the CPU it must not depend on the ranks, since the bits depend on it.
    """
    tokens = sum(each.statistics.tokens for each in data.sources) / sum(map(len, data.sources))
    count, room = 2, _CPU_PASS_TOKENS
    if devices.count():
        count, room = (job.ranks or devices.count()) * job.rendezvous.hosts, _GPU_PASS_TOKENS
    has_texts = any("text" in each.summary.layouts for each in data.sources)
    room = min(room, recipe.sequence_length or (TEXT_LENGTH if has_texts else room))
    while count < recipe.batch_size and tokens * math.ceil(recipe.batch_size / count) > room:
        count *= 2
    return max(recipe.batch_size // count, 1)


def _choose_ranks(sized: Callable[[int], Recipe], threads: int | None, hosts: int) -> int:
    """The most ranks that all get equal work, and leave few cores idle."""
    cores = max(1, find_cores().usable // (threads or 1))
    for ranks in range(min(cores, _MAX_DEFAULT_RANKS), 1, -1):
        with suppress(ConfigError):  # A config's batch may not suit so many.
            is_even = sized(ranks * hosts).micro_batches % (ranks * hosts) == 0
            if is_even and cores % ranks <= cores // 8:
                return ranks
    return 1
