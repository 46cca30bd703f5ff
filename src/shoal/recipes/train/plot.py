"""Draws a run's losses."""

import json
from pathlib import Path


def plot_losses(metrics: Path, picture: Path) -> None:
    """GRPO's reward takes the place of its loss, which says nothing of progress."""
    from matplotlib.figure import Figure

    with metrics.open() as file:
        lines = list(map(json.loads, file))
    name = "reward" if "reward" in lines[-1] else "loss"
    held_out = [(line["step"], line[key]) for line in lines if (key := f"eval_{name}") in line]
    if (first := lines[0].get(f"initial_eval_{name}")) is not None:
        held_out.insert(0, (0, first))
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    steps, values = ([line.get(key) for line in lines] for key in ("step", name))
    axes.plot(steps, values, "." if len(lines) == 1 else "-", linewidth=1, label="training")
    if held_out:
        axes.plot(*zip(*held_out, strict=True), "o-", label="held out")
    axes.set(xlabel="step", ylabel=name)
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(picture, dpi=120)
