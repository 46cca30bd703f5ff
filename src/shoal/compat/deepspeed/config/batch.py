"""Computes the global batch size, micro-batch size and accumulation steps of a config."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from shoal.compat.deepspeed.config.keys import ACCUMULATION, MICRO, TOTAL
from shoal.compat.deepspeed.config.settings import Settings
from shoal.errors import ConfigError

BATCH_KEYS = (TOTAL, MICRO, ACCUMULATION)
_MAX_MULTIPLE = 720_720  # DeepSpeed's largest multiple of a micro-batch size.


class ElasticityError(ConfigError):
    pass


class ElasticityConfigError(ElasticityError):
    """The elasticity section cannot be used."""


class ElasticityIncompatibleWorldSize(ElasticityError):
    """The elastic batch size is not valid for this world size."""


class Batch(NamedTuple):
    total: int
    micro: int
    accumulation: int


def resolve_batch(settings: Settings, world_size: int) -> Batch:
    ranks, rest = divmod(world_size, settings.replica_size)  # The data-parallel size.
    if rest:
        raise ConfigError(
            f"{settings.origin} uses {settings.replica_size} ranks for tensor, sequence and "
            f"pipeline parallelism, so it needs a multiple of that many, and not {world_size}."
        )
    if settings["elasticity.enabled"]:
        given = [key for key in BATCH_KEYS if settings.has_value(key)]
        if given and not settings["elasticity.ignore_non_elastic_batch_info"]:
            raise ElasticityConfigError(
                f"{settings.origin}: elasticity chooses {' and '.join(given)}. Leave that out, or "
                "set elasticity.ignore_non_elastic_batch_info."
            )
        settings.ignore(given, "elasticity chooses it")
        size, counts = choose_elastic_batch(settings, ranks)
        return fit_elastic_batch(settings, size, counts, ranks)
    total, micro, steps = (settings[key] for key in BATCH_KEYS)
    if is_pending(settings):
        raise unfilled_error(settings, next(filter(settings.is_auto, BATCH_KEYS)))
    if not total and not micro:
        raise settings.error(TOTAL, f"or {MICRO} must be given.")
    steps = steps or (total // (micro * ranks) if total and micro else 1)
    micro = micro or total // (steps * ranks)
    total = total or micro * steps * ranks
    if total != micro * steps * ranks:
        factors = " × ".join(f"{key} ({settings[key]})" for key in BATCH_KEYS[1:] if settings[key])
        relation = "equal" if settings[MICRO] and settings[ACCUMULATION] else "be a multiple of"
        raise settings.error(
            TOTAL,
            f"is {total}, and must {relation} {factors}{' × ' * bool(factors)}the ranks ({ranks}).",
        )
    return Batch(total, micro, steps)


def is_pending(settings: Settings) -> bool:
    """Whether the batch sizes depend on an "auto" that is not filled in yet."""
    is_elastic, given = settings["elasticity.enabled"], sum(map(settings.has_value, BATCH_KEYS))
    return not is_elastic and given < 2 and any(map(settings.is_auto, BATCH_KEYS))


def unfilled_error(settings: Settings, key: str) -> ConfigError:
    return settings.error(
        key,
        'is "auto", and nothing here fills that in. Write its value. (Only the Trainer and '
        "`shoal train` fill in any, and only those that they have an option for.)",
    )


def choose_elastic_batch(settings: Settings, ranks: int | None) -> tuple[int, list[int]]:
    """Returns the batch size that is valid for the most world sizes, and those sizes."""

    def option(name: str) -> Any:
        if (value := settings[f"elasticity.{name}"]) is None:
            raise ElasticityConfigError(f"{settings.origin}: elasticity.{name} must be given.")
        return value

    cap, fewest, most = map(option, ("max_train_batch_size", "min_gpus", "max_gpus"))
    micros, larger = option("micro_batch_sizes"), option("prefer_larger_batch")
    by_hosts = settings["elasticity.version"] == "0.2"
    per_host = option("num_gpus_per_node") if by_hosts else 1
    if fewest > most or max(micros) > cap // per_host:
        raise ElasticityConfigError(
            f"{settings.origin}: in elasticity, min_gpus must be at most max_gpus, and no "
            "micro-batch may be above max_train_batch_size for each GPU of a host."
        )
    allowed = range(
        fewest // per_host or 1, (most // per_host or cap // per_host // min(micros)) + 1
    )
    bases = {base for base in (*micros, math.lcm(*micros)) if base <= cap // per_host}
    sizes = {base * _highly_composite(cap // per_host // base) for base in bases}
    counts = {size: _valid_world_sizes(size, micros, allowed) for size in sizes}
    best = max(sizes, key=lambda size: (len(counts[size]), size if larger else -size))
    size, valid = best * per_host, [count * per_host for count in counts[best]]
    if by_hosts and ranks and ranks not in valid and min(micros) * ranks <= cap:
        # Version 0.2 then falls back to a size for these ranks alone.
        fits = filter(None, (cap - cap % (micro * ranks) for micro in micros))
        return (max if larger else min)(fits), [ranks]
    if not valid:
        raise ElasticityConfigError(
            f"{settings.origin}: no batch size suits any count from min_gpus to max_gpus. Raise "
            "elasticity.max_train_batch_size."
        )
    return size, valid


def fit_elastic_batch(settings: Settings, size: int, counts: list[int], ranks: int) -> Batch:
    if ranks not in counts:
        raise ElasticityIncompatibleWorldSize(
            f"{settings.origin}: elasticity chooses a batch of {size}, which {ranks} ranks cannot "
            f"share. These numbers can: {', '.join(map(str, counts))}."
        )
    micro = max(m for m in settings["elasticity.micro_batch_sizes"] if size // ranks % m == 0)
    return Batch(size, micro, size // ranks // micro)


def _valid_world_sizes(size: int, micros: Iterable[int], allowed: range) -> list[int]:
    quotients = (size // micro for micro in micros if size % micro == 0)
    return sorted({count for each in quotients for count in _divisors(each) if count in allowed})


def _divisors(number: int) -> set[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return {*small, *(number // factor for factor in small)}


def _highly_composite(limit: int) -> int:
    """The largest number up to `limit` that has more divisors than any below it."""
    counts = {1: 1}  # Divisor counts. Such numbers have only the smallest prime factors.
    for prime in (2, 3, 5, 7, 11, 13):
        for number, count in list(counts.items()):
            power = 1
            while number * prime**power <= min(limit, _MAX_MULTIPLE):
                counts[number * prime**power] = count * (power + 1)
                power += 1
    return max(counts, key=lambda number: (counts[number], -number))
