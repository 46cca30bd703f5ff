"""The results of a profile, and the text and table rows that present them."""

import statistics
from collections import Counter
from dataclasses import dataclass, field

from shoal._utils.formatting import describe_bytes, printable, table
from shoal._utils.phases import PHASES

MODULE_COLUMNS = [
    "module",
    "parameters",
    "forward FLOPs",
    "backward FLOPs",
    "forward ms",
    "backward ms",
]
_STRAGGLER_RATIO = 1.1  # Of a straggler's busy time to the median of the other ranks'.
_SHOWN_MODULES = 12
_BUSY_PHASES = [name for name in PHASES if name not in ("communication", "waiting")]


@dataclass(frozen=True, kw_only=True)
class ModuleProfile:
    """The cost of one module, including its submodules, over the profiled block.

    Attributes:
        kind: The name of the module's class.
        parameters: The number of parameter elements in the full, unsharded module.
        forward_flops: FLOPs of the forward passes, summed over the ranks. A multiply-add is two.
        backward_flops: The same for the backward passes, with any recomputed activations.
        forward_seconds: Time in the forward passes, averaged over the ranks.
        backward_seconds: The same for the backward passes.
    """

    kind: str
    parameters: int
    forward_flops: int
    backward_flops: int
    forward_seconds: float
    backward_seconds: float


@dataclass(frozen=True, kw_only=True)
class RankProfile:
    """The time and memory of one rank, over the profiled block.

    Attributes:
        host: The name of the rank's host.
        seconds: Time by phase: `forward`, `backward`, `communication`, `waiting`, `update` and
            `other`, such as data loading. The phases add up to the length of the block.
        memory: Bytes of `weights`, `masters` (fp32 master weights), `gradients` and
            `optimizer state`, computed from the layout, and the measured peak of `activations`.
    """

    host: str
    seconds: dict[str, float]
    memory: dict[str, int]


@dataclass(kw_only=True)
class Profile:
    """What `Engine.profile` measured. It is empty until the block ends, then equal on all ranks.

    The attributes are totals for the block. `print(profile)` shows a summary per step.

    Attributes:
        steps: The number of optimizer steps taken.
        flops: FLOPs of all ranks, including those outside the model, such as in a loss.
        modules: The cost of each module, by name. The model's own name is `""`.
        ranks: The time and memory of each rank, in rank order.
        fused: The modules that have fused kernels, by name, each with the kind of its kernel.
        unfused: Why a module has none, or why some of its calls in the block did not use it.
    """

    steps: int = 0
    flops: int = 0
    modules: dict[str, ModuleProfile] = field(default_factory=dict)
    ranks: list[RankProfile] = field(default_factory=list)
    fused: dict[str, str] = field(default_factory=dict)
    unfused: dict[str, str] = field(default_factory=dict)

    @property
    def slowest_rank(self) -> int:
        """The rank that spent the most time outside communication and waiting."""
        return max(range(len(self.ranks)), key=lambda rank: _busy(self.ranks[rank]), default=0)

    def __str__(self) -> str:
        if not self.ranks:
            return "The profile is not ready until its block has ended."
        rows = module_rows(self)
        # Show the outermost modules, and only the first of a numbered list of blocks.
        names = [n for n in rows if not any(p.isdigit() and p != "0" for p in n.split("."))]
        shown = sorted(names, key=lambda name: name.count("."))[:_SHOWN_MODULES]
        modules = [MODULE_COLUMNS, *(rows[name] for name in names if name in shown)]
        tables = (table(t, numeric_from=1) for t in (time_rows(self), memory_rows(self), modules))
        return "\n\n".join(
            [
                f"{headline(self)}\n{slowest(self)}",
                *tables,
                *filter(None, ["\n".join(fusion_lines(self))]),
            ]
        )


def headline(profile: Profile) -> str:
    seconds, steps, size = sum(profile.ranks[0].seconds.values()), profile.steps, len(profile.ranks)
    time = f"{_ms_per_step(profile, seconds)} ms"
    rate = f"{_with_prefix(profile.flops / seconds)}FLOP/s over {size} rank{'s' * (size > 1)}"
    if not steps:
        return f"{time} with no step, at {rate}."
    return f"{steps} step{'s' * (steps > 1)} of {time}, at {rate}. Figures are per step."


def slowest(profile: Profile) -> str:
    """A sentence that names the slowest rank, or the longest phase if there is one rank."""
    rank = profile.ranks[profile.slowest_rank]
    if not (others := [each for each in profile.ranks if each is not rank]):
        return f"Its longest phase is {max(PHASES, key=rank.seconds.__getitem__)}."
    median = statistics.median(map(_busy, others))
    who = f"Rank {profile.slowest_rank}, on {printable(rank.host)},"
    if _busy(rank) < _STRAGGLER_RATIO * median:
        return f"The ranks are within 10% of one another. {who} is the slowest."
    excess = {
        name: rank.seconds[name] - statistics.median(each.seconds[name] for each in others)
        for name in _BUSY_PHASES
    }
    cause, lag = max(excess, key=excess.__getitem__), _ms_per_step(profile, _busy(rank) - median)
    where = "outside the model and the engine" if cause == "other" else f"in {cause}"
    return f"{who} is the slowest: it works {lag} ms longer than the others, mostly {where}."


def fusion_lines(profile: Profile) -> list[str]:
    """A sentence on what is fused, and one for each reason why something was not."""
    counts = (f"{kind} ({count})" for kind, count in Counter(profile.fused.values()).items())
    lines = [f"Fused: {', '.join(sorted(counts))}."] if profile.fused else []
    names: dict[str, list[str]] = {}
    for name in filter(profile.unfused.__contains__, profile.modules):
        names.setdefault(profile.unfused[name], []).append(name or profile.modules[name].kind)
    for reason, (first, *others) in names.items():
        more = f" and {len(others)} more" * bool(others)
        lines.append(printable(f"Not fused in {first}{more}: {reason}."))
    return lines


def time_rows(profile: Profile) -> list[list[str]]:
    rows = (
        [f"rank {rank}", *(_ms_per_step(profile, each.seconds[name]) for name in PHASES)]
        for rank, each in enumerate(profile.ranks)
    )
    return [["ms", *PHASES], *rows]


def memory_rows(profile: Profile) -> list[list[str]]:
    """Leaves out the kinds of memory that no rank has."""
    kinds = list({kind: 0 for each in profile.ranks for kind, size in each.memory.items() if size})
    rows = (
        [f"rank {rank}", *(describe_bytes(each.memory.get(kind, 0)) for kind in kinds)]
        for rank, each in enumerate(profile.ranks)
    )
    return [["memory", *kinds], *rows]


def module_rows(profile: Profile) -> dict[str, list[str]]:
    rows, steps = {}, profile.steps or 1
    for name, each in profile.modules.items():
        flops = (_with_prefix(n / steps).strip() for n in (each.forward_flops, each.backward_flops))
        times = (_ms_per_step(profile, s) for s in (each.forward_seconds, each.backward_seconds))
        rows[name] = [name or each.kind, f"{each.parameters:,}", *flops, *times]
    return rows


def _busy(rank: RankProfile) -> float:
    return sum(rank.seconds[name] for name in _BUSY_PHASES)


def _ms_per_step(profile: Profile, seconds: float) -> str:
    return f"{1000 * seconds / (profile.steps or 1):,.1f}"


def _with_prefix(count: float) -> str:
    """Such as "1.5 G"."""
    power = min(len(str(int(count))) - 1, 15) // 3
    return f"{count / 1000**power:.1f} {'kMGTP'[power - 1]}" if power else f"{count:.0f} "
