"""What a profile found, and its summary as text."""

import statistics
from dataclasses import dataclass, field

from shoal._utils.formatting import describe_bytes, printable, table
from shoal._utils.phases import PHASES

_NOTICEABLE = 1.1  # A rank stands out if it works this much longer than the others.
_SHOWN_MODULES = 12
_OWN_PHASES = [name for name in PHASES if name not in ("communication", "waiting")]


@dataclass(frozen=True, kw_only=True)
class ModuleProfile:
    """A module with those inside it. FLOPs are summed over the ranks, and seconds averaged."""

    kind: str
    parameters: int
    forward_flops: int
    backward_flops: int
    forward_seconds: float
    backward_seconds: float


@dataclass(frozen=True, kw_only=True)
class RankProfile:
    host: str
    seconds: dict[str, float]  # By phase.
    memory: dict[str, int]  # Bytes by kind.


@dataclass(kw_only=True)
class Profile:
    """It is empty until its block ends, and then equal on all ranks. Figures cover the block."""

    steps: int = 0
    flops: int = 0  # With those outside the model, as in a loss.
    modules: dict[str, ModuleProfile] = field(default_factory=dict)  # The model's own name is "".
    ranks: list[RankProfile] = field(default_factory=list)

    @property
    def slowest_rank(self) -> int:
        """The one that spent the longest on other things than communication and waiting."""
        return max(range(len(self.ranks)), key=lambda rank: _work(self.ranks[rank]), default=0)

    def __str__(self) -> str:
        if not self.ranks:
            return "The profile is not ready until its block has ended."
        rows = module_rows(self)
        # Those nearest the top, and of a list of blocks only the first.
        names = [
            name for name in rows if not any(p.isdigit() and p != "0" for p in name.split("."))
        ]
        shown = sorted(names, key=lambda name: name.count("."))[:_SHOWN_MODULES]
        modules = [MODULE_COLUMNS, *(rows[name] for name in names if name in shown)]
        tables = (
            table(each, numeric_from=1) for each in (time_rows(self), memory_rows(self), modules)
        )
        return "\n\n".join([f"{headline(self)}\n{verdict(self)}", *tables])


MODULE_COLUMNS = [
    "module",
    "parameters",
    "forward FLOPs",
    "backward FLOPs",
    "forward ms",
    "backward ms",
]


def headline(profile: Profile) -> str:
    seconds, steps = sum(profile.ranks[0].seconds.values()), profile.steps
    rate = f"{_amount(profile.flops / seconds)}FLOP/s over {len(profile.ranks)} rank"
    rate += "s" * (len(profile.ranks) > 1)
    if not steps:
        return f"{_milliseconds(profile, seconds)} ms with no step, at {rate}."
    return (
        f"{steps} step{'s' * (steps > 1)} of {_milliseconds(profile, seconds)} ms, at {rate}. "
        "Figures are per step."
    )


def verdict(profile: Profile) -> str:
    slowest = profile.ranks[profile.slowest_rank]
    if not (others := [each for each in profile.ranks if each is not slowest]):
        return f"Its longest phase is {max(PHASES, key=slowest.seconds.__getitem__)}."
    usual = statistics.median(map(_work, others))
    who = f"Rank {profile.slowest_rank}, on {printable(slowest.host)},"
    if _work(slowest) < _NOTICEABLE * usual:
        return f"The ranks are within a tenth of one another. {who} is the slowest."
    excess = {
        name: slowest.seconds[name] - statistics.median(each.seconds[name] for each in others)
        for name in _OWN_PHASES
    }
    cause = max(excess, key=excess.__getitem__)
    where = "outside the model and the engine" if cause == "other" else f"in {cause}"
    return (
        f"{who} is the slowest: it works {_milliseconds(profile, _work(slowest) - usual)} ms "
        f"longer than the others, mostly {where}."
    )


def time_rows(profile: Profile) -> list[list[str]]:
    rows = (
        [f"rank {rank}", *(_milliseconds(profile, each.seconds[name]) for name in PHASES)]
        for rank, each in enumerate(profile.ranks)
    )
    return [["ms", *PHASES], *rows]


def memory_rows(profile: Profile) -> list[list[str]]:
    kinds = memory_kinds(profile)
    rows = (
        [f"rank {rank}", *(describe_bytes(each.memory.get(kind, 0)) for kind in kinds)]
        for rank, each in enumerate(profile.ranks)
    )
    return [["memory", *kinds], *rows]


def memory_kinds(profile: Profile) -> list[str]:
    return list({kind: 0 for each in profile.ranks for kind, size in each.memory.items() if size})


def module_rows(profile: Profile) -> dict[str, list[str]]:
    steps = profile.steps or 1
    return {
        name: [
            name or each.kind,
            f"{each.parameters:,}",
            *(
                _amount(flops / steps).strip()
                for flops in (each.forward_flops, each.backward_flops)
            ),
            *(
                _milliseconds(profile, seconds)
                for seconds in (each.forward_seconds, each.backward_seconds)
            ),
        ]
        for name, each in profile.modules.items()
    }


def _work(rank: RankProfile) -> float:
    return sum(rank.seconds[name] for name in _OWN_PHASES)


def _milliseconds(profile: Profile, seconds: float) -> str:
    return f"{1000 * seconds / (profile.steps or 1):,.1f}"


def _amount(count: float) -> str:
    power = min(len(str(int(count))) - 1, 15) // 3
    return f"{count / 1000**power:.1f} {'kMGTP'[power - 1]}" if power else f"{count:.0f} "
