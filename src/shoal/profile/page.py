"""Renders a profile as one self-contained HTML file, without scripts."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from shoal._utils.phases import PHASES
from shoal.profile import results
from shoal.profile.results import Profile
from shoal.profile.trace import Lane

_COLUMNS = 400  # Of the timeline. Each takes the colour of the phase that fills most of it.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render_page(profile: Profile, lanes: Sequence[Lane]) -> str:
    memory, style = results.memory_rows(profile), Path(__file__).with_name("page.css").read_text()
    title = escape(f"Profile of {profile.modules[''].kind}")
    span = max(lane.intervals[-1][0] for lane in lanes)
    total = sum(profile.ranks[0].seconds.values())
    part = f"The first {span / 1e9:.2f} s" if span / 1e9 < 0.99 * total else f"All {total:.2f} s"
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{title}</title><style>{style}</style>
<h1>{title}</h1>
<p>{escape(results.headline(profile))}<br><strong>{escape(results.slowest(profile))}</strong></p>
<h2>Time</h2>
{_bars(profile, PHASES, [each.seconds.items() for each in profile.ranks])}
{_table(results.time_rows(profile))}
<h2>Timeline</h2>
<p>{part}. To zoom in, open trace.json in Perfetto.</p>
{_bars(profile, PHASES, [_columns(lane, span) for lane in lanes])}
<h2>Memory</h2>
{_bars(profile, memory[0][1:], [each.memory.items() for each in profile.ranks])}
{_table(memory)}
<h2>Kernels</h2>
<p>{"<br>".join(map(escape, results.fusion_lines(profile))) or "No layer is fused."}</p>
<h2>Modules</h2>
<p>FLOPs are summed over the ranks, and times averaged. Click a module to see those inside it.</p>
<div class="scroll"><div class="modules">{_modules(profile)}</div></div>
</html>
"""


def _bars(
    profile: Profile, kinds: Sequence[str], ranks: Sequence[Iterable[tuple[str, float]]]
) -> str:
    bars = [[(kind, amount) for kind, amount in parts if amount] for parts in ranks]
    longest = max(sum(amount for _, amount in parts) for parts in bars) or 1
    legend = (f'<span><i class="c{n}"></i>{escape(kind)}</span>' for n, kind in enumerate(kinds))
    rows = []
    for rank, parts in enumerate(bars):
        label = f"<b>rank {rank}</b>" if rank == profile.slowest_rank else f"rank {rank}"
        pieces = (_piece(kinds.index(kind), amount / longest, kind) for kind, amount in parts)
        rows.append(f'<span>{label}</span><span class="bar">{"".join(pieces)}</span>')
    return f'<p class="legend">{"".join(legend)}</p><div class="bars">{"".join(rows)}</div>'


def _piece(colour: int, share: float, title: str) -> str:
    return f'<i class="c{colour}" style="width:{share:.3%}" title="{escape(title)}"></i>'


def _columns(lane: Lane, span: int) -> list[tuple[str, float]]:
    width = -(-span // _COLUMNS)
    columns: list[Counter[str]] = [Counter() for _ in range(_COLUMNS)]
    for start, end, phase, _ in lane.spans():
        for index in range(start // width, -(-end // width)):
            columns[index][phase] += min(end, (index + 1) * width) - max(start, index * width)
    leading = (column.most_common(1)[0][0] for column in columns if column)
    return [(phase, len(list(run))) for phase, run in itertools.groupby(leading)]


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = []
    for index, row in enumerate(rows):
        tag = "td" if index else "th"
        lines += ["<tr>", *(f"<{tag}>{escape(cell)}</{tag}>" for cell in row), "</tr>"]
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'


def _modules(profile: Profile) -> str:
    rows, model = results.module_rows(profile), profile.modules[""]
    children: dict[str, list[str]] = {name: [] for name in rows}
    for name in filter(None, rows):
        parent = name.rpartition(".")[0]
        children[parent if parent in children else ""].append(name)
    longest = model.forward_seconds + model.backward_seconds or 1

    def render(name: str, depth: int) -> str:
        module = profile.modules[name]
        label = f"{escape(name.rpartition('.')[2])} <small>{escape(module.kind)}</small>"
        bar = _piece(0, module.forward_seconds / longest, "forward")
        bar += _piece(1, module.backward_seconds / longest, "backward")
        cells = f'<span style="padding-left:{depth + 1}em" title="{escape(name)}">{label}</span>'
        cells += "".join(f"<span>{cell}</span>" for cell in rows[name][1:])
        cells += f'<span class="bar">{bar}</span>'
        if not children[name]:
            return f'<div class="row">{cells}</div>'
        below = "".join(render(each, depth + 1) for each in children[name])
        state = " open" if depth < 2 and len(children[name]) < 16 else ""
        return f'<details{state}><summary class="row">{cells}</summary>{below}</details>'

    headings = "".join(f"<b>{name}</b>" for name in results.MODULE_COLUMNS)
    return f'<div class="row">{headings}</div>{render("", 0)}'
