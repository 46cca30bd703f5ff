"""The launcher of `shoal train`: it checks and prepares everything once, then starts the ranks."""

import math
import tempfile
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shoal._utils.formatting import describe_count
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
from shoal.recipes.train.checkpoints import STOP_SIGNALS, refuse_other_run, saved_identity
from shoal.recipes.train.data import Data, prepare_data
from shoal.recipes.train.deepspeed_config import ConfigResolver
from shoal.recipes.train.estimate import estimate_run
from shoal.recipes.train.output import Output
from shoal.recipes.train.preview import show_preview
from shoal.recipes.train.progress import say
from shoal.recipes.train.recipe import TEXT_LENGTH, DataRequest, Recipe
from shoal.sharding.model_scan import scan_model
from shoal.sharding.shared.placement import memory_needs
from shoal.system import devices
from shoal.system.cores import find_cores
from shoal.system.memory import require_memory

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
    ranks: int
    summary: str


def preview(
    recipe: Recipe, resolver: ConfigResolver | None, request: DataRequest, job: Job
) -> None:
    plan = _make_plan(recipe, resolver, request, job, checks_memory=False)
    sizes = plan.meta_models, plan.needs, plan.ranks, job.rendezvous.hosts
    show_preview(
        plan.data, plan.recipe, plan.tokenizer, estimate_run(plan.recipe, plan.data, *sizes)
    )
    say(f"Without --preview, this trains {plan.summary}")


def finetune(
    recipe: Recipe, resolver: ConfigResolver | None, request: DataRequest, job: Job, options: str
) -> Outcome:
    """`options` is the recipe file that goes beside the result."""
    plan = _make_plan(recipe, resolver, request, job, checks_memory=True)
    # Every host prepares the same data. Only the first, which has rank 0, writes the result.
    output = Output(recipe.output) if job.rendezvous.is_first else None
    lease = output.leased(plan.needs["weights"]) if output else nullcontext()
    with lease, tempfile.TemporaryDirectory(prefix="shoal-") as name:
        recipe = _find_weights(plan, job)
        refuse_other_run(Output(recipe.output).checkpoints, recipe)
        folder = Path(name)
        recipe.write(folder)
        plan.data.write(folder)
        plan.tokenizer.save_pretrained(folder / "tokenizer")
        say(f"Training {plan.summary}")
        if output:
            plan.tokenizer.save_pretrained(output.staging)
            (output.staging / "recipe.yaml").write_text(options, "utf-8")
            if output.has_model:
                say(f"The model in {output.folder} is replaced only once this run has succeeded.")
            output.mark_as_ours()
        outcome = launch(
            _RANK_PROGRAM, [name], plan.ranks, job.rendezvous, is_module=True, threads=job.threads
        )
        fallback.remove_empty_folders(recipe)
        # A signal that comes after the last step stops nothing.
        if not output or not output.is_published:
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
    checks_memory: bool,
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
    if checks_memory and not devices.count():  # The ranks look at their GPUs themselves.
        ours = {purpose: size // hosts for purpose, size in needs.items()}
        require_memory(ours, "Try --lora-rank 16 with --precision bf16, or a smaller model.")

    is_older = migration.is_from_before_objectives(
        saved_identity(Output(recipe.output).checkpoints)
    )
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
    _check_plan(recipe, ranks * hosts // recipe.replica_size, steps, len(held_out))

    trained = sum(p.numel() for p in meta_models[0].parameters() if p.requires_grad)
    where = describe_count(ranks, "rank") + f" of each of {hosts} hosts" * (hosts > 1)
    summary = (
        f"{trained:,} parameters of {recipe.model} by {recipe.objective} on {where}: "
        f"{describe_count(steps, 'step')} over {describe_count(len(training), 'sample')}, with "
        f"{len(held_out):,} held out."
    )
    return _Plan(recipe, data, tokenizer, meta_models, needs, ranks, summary)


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
    wrappers = Optimizers(models.make_optimizer(meta_models[0], recipe), None).wrappers
    needs = memory_needs(scan_model(meta_models[0], wrappers, recipe.precision))
    if models.make_config(recipe).offload:
        del needs["optimizer state"]
    for frozen in meta_models[1:]:
        name = "teacher" if recipe.objective == "distill" else "reference"
        needs[name] = memory_needs(scan_model(frozen, [], recipe.precision))["weights"]
    return needs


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
