"""Works out the three batch sizes: from those that a config gives, or from its elasticity."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from shoal.compat.deepspeed.config.keys import ACCUMULATION, MICRO, TOTAL
from shoal.compat.deepspeed.config.settings import Settings
from shoal.errors import ConfigError

TRIAD = (TOTAL, MICRO, ACCUMULATION)
_MOST_MULTIPLE = 720_720  # DeepSpeed multiplies a micro-batch by no more.


class ElasticityError(ConfigError):
    pass


class ElasticityConfigError(ElasticityError):
    """The elasticity section cannot be used."""


class ElasticityIncompatibleWorldSize(ElasticityError):
    """The batch size that it leads to does not suit this number of ranks."""


class Batch(NamedTuple):
    total: int
    micro: int
    accumulation: int


def resolve_batch(settings: Settings, all_ranks: int) -> Batch:
    ranks, rest = divmod(all_ranks, settings.replica_size)  # From here on, a replica counts as one.
    if rest:
        raise ConfigError(
            f"{settings.origin} splits the model across {settings.replica_size} ranks, so it needs "
            f"a multiple of that many, and not {all_ranks}."
        )
    if settings["elasticity.enabled"]:
        given = [key for key in TRIAD if settings.gives(key)]
        if given and not settings["elasticity.ignore_non_elastic_batch_info"]:
            raise ElasticityConfigError(
                f"{settings.origin}: elasticity chooses {' and '.join(given)}. Leave that out, or "
                "set elasticity.ignore_non_elastic_batch_info."
            )
        settings.set_aside(given, "elasticity chooses it")
        size, counts = choose_elastic_batch(settings, ranks)
        return fit_elastic_batch(settings, size, counts, ranks)
    total, micro, steps = (settings[key] for key in TRIAD)
    if is_open(settings):
        raise unfilled(settings, next(filter(settings.is_auto, TRIAD)))
    if not total and not micro:
        raise settings.error(TOTAL, f"or {MICRO} must be given.")
    steps = steps or (total // (micro * ranks) if total and micro else 1)
    micro = micro or total // (steps * ranks)
    total = total or micro * steps * ranks
    if total != micro * steps * ranks:
        factors = " × ".join(f"{key} ({settings[key]})" for key in TRIAD[1:] if settings[key])
        relation = "equal" if settings[MICRO] and settings[ACCUMULATION] else "be a multiple of"
        raise settings.error(
            TOTAL,
            f"is {total}, and must {relation} {factors}{' × ' * bool(factors)}the ranks ({ranks}).",
        )
    return Batch(total, micro, steps)


def is_open(settings: Settings) -> bool:
    """Whether the batch sizes wait for an "auto" to be filled in."""
    is_elastic, given = settings["elasticity.enabled"], sum(map(settings.gives, TRIAD))
    return not is_elastic and given < 2 and any(map(settings.is_auto, TRIAD))


def unfilled(settings: Settings, key: str) -> ConfigError:
    return settings.error(
        key,
        'is "auto", and nothing here fills that in. Write its value. (Only the Trainer and '
        "`shoal train` fill in any, and only those that they have an option for.)",
    )


def choose_elastic_batch(settings: Settings, ranks: int | None) -> tuple[int, list[int]]:
    """The batch size that the most rank counts can share, and those counts."""

    def option(name: str) -> int:
        if (value := settings[f"elasticity.{name}"]) is None:
            raise ElasticityConfigError(f"{settings.origin}: elasticity.{name} must be given.")
        return value  # type: ignore[no-any-return]

    cap, fewest, most = map(option, ("max_train_batch_size", "min_gpus", "max_gpus"))
    option("micro_batch_sizes")
    micros, larger = settings["elasticity.micro_batch_sizes"], option("prefer_larger_batch")
    by_hosts = settings["elasticity.version"] == "0.2"
    unit = option("num_gpus_per_node") if by_hosts else 1
    if fewest > most or max(micros) > cap // unit:
        raise ElasticityConfigError(
            f"{settings.origin}: in elasticity, min_gpus must be at most max_gpus, and no "
            "micro-batch may be above max_train_batch_size for each GPU of a host."
        )
    allowed = range(fewest // unit or 1, (most // unit or cap // unit // min(micros)) + 1)
    bases = {base for base in (*micros, math.lcm(*micros)) if base <= cap // unit}
    sizes = {base * _most_divisible(cap // unit // base) for base in bases}
    counts = {size: _count_sharers(size, micros, allowed) for size in sizes}
    best = max(sizes, key=lambda size: (len(counts[size]), size if larger else -size))
    size, sharers = best * unit, [count * unit for count in counts[best]]
    if by_hosts and ranks and ranks not in sharers and min(micros) * ranks <= cap:
        # This version then gives up on sharing.
        fits = filter(None, (cap - cap % (micro * ranks) for micro in micros))
        return (max if larger else min)(fits), [ranks]
    if not sharers:
        raise ElasticityConfigError(
            f"{settings.origin}: no batch size suits any count from min_gpus to max_gpus. Raise "
            "elasticity.max_train_batch_size."
        )
    return size, sharers


def fit_elastic_batch(settings: Settings, size: int, counts: list[int], ranks: int) -> Batch:
    if ranks not in counts:
        raise ElasticityIncompatibleWorldSize(
            f"{settings.origin}: elasticity chooses a batch of {size}, which {ranks} ranks cannot "
            f"share. These numbers can: {', '.join(map(str, counts))}."
        )
    micro = max(m for m in settings["elasticity.micro_batch_sizes"] if size // ranks % m == 0)
    return Batch(size, micro, size // ranks // micro)


def _count_sharers(size: int, micros: Iterable[int], allowed: range) -> list[int]:
    shares = (size // micro for micro in micros if size % micro == 0)
    return sorted({count for share in shares for count in _divisors(share) if count in allowed})


def _divisors(number: int) -> set[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return {*small, *(number // factor for factor in small)}


def _most_divisible(limit: int) -> int:
    """The largest number up to `limit` that has more divisors than any below it."""
    counts = {1: 1}  # Such numbers have only the smallest primes.
    for prime in (2, 3, 5, 7, 11, 13):
        for number, count in list(counts.items()):
            power = 1
            while number * prime**power <= min(limit, _MOST_MULTIPLE):
                counts[number * prime**power] = count * (power + 1)
                power += 1
    return max(counts, key=lambda number: (counts[number], -number))
