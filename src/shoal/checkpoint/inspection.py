"""`shoal checkpoint show` and `verify`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from shoal._utils.formatting import describe_bytes, describe_names, printable
from shoal.checkpoint.format.contents import Checkpoint, SavedOptimizer
from shoal.checkpoint.format.model_folder import untied
from shoal.checkpoint.format.values import find_stored, name_dtype, read_all
from shoal.checkpoint.readers import list_steps, open_checkpoint, require_checkpoint


def show(folder: Path, step: int | None, with_tensors: bool) -> Iterator[str]:
    with open_checkpoint(path := require_checkpoint(folder, step), step) as checkpoint:
        with checkpoint.files.parsing(""):
            checkpoint.check_files(0, 1)
            rows = list(_describe(checkpoint))
        if len(steps := list_steps(path.parent)) > 1 and path in steps.values():
            rows.append(("all steps", ", ".join(map(str, steps))))
        yield str(path)
        yield from (f"  {label:<11}{printable(text)}" for label, text in rows)
        firsts: dict[int, str] = {}
        for name, value in checkpoint.tensors.items() if with_tensors else ():
            first = firsts.setdefault(id(value), name)
            tie = f", tied to {first}" if first != name else ""
            yield printable(f"{name}  {name_dtype(value.dtype)} {list(value.shape)}{tie}")


def verify(path: Path, step: int | None) -> int:
    """Raises at the first damage. Returns the size of the tensors in bytes."""
    with open_checkpoint(path, step) as checkpoint, checkpoint.files.parsing(""):
        checkpoint.check_files(0, 1)
        holders = checkpoint, *checkpoint.optimizers, *checkpoint.groups, *checkpoint.schedulers
        tensors = find_stored([vars(each) for each in holders])
        with checkpoint.files.deferred_checks():
            for tensor in tensors:
                tensor.verify()
        return sum(tensor.nbytes for tensor in tensors)


def _describe(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    yield "saved by", checkpoint.origin
    yield "step", str(checkpoint.step)
    tensors = untied(checkpoint.tensors).values()
    sizes = Counter[str]()
    for tensor in tensors:
        sizes[name_dtype(tensor.dtype)] += tensor.size
    counts = ", ".join(f"{count:,} {dtype}" for dtype, count in sizes.most_common())
    total = describe_bytes(sum(tensor.nbytes for tensor in tensors))
    yield "model", f"{len(tensors)} tensors, {total}: {counts}"
    for optimizer in checkpoint.optimizers:
        yield "optimizer", _describe_optimizer(optimizer, checkpoint)
    for scheduler in checkpoint.schedulers:
        yield "scheduler", scheduler.kind or f"with {describe_names(scheduler.state, most=4)}"
    if checkpoint.loss_scale:
        yield "loss scale", f"{checkpoint.loss_scale['value']:g}"
    if (place := checkpoint.position) and place["source"]:
        yield "data", f"{place['sample']} into epoch {place['epochs']} of {place['source']}"
    if checkpoint.conditions:
        yield "trained on", "; ".join(f"{k}: {v}" for k, v in checkpoint.conditions.items())
    if (extra := checkpoint.extra) is not None:
        yield "extra", describe_names(extra, 8) if isinstance(extra, dict) else type(extra).__name__


def _describe_optimizer(optimizer: SavedOptimizer, checkpoint: Checkpoint) -> str:
    states = [checkpoint.optimizer_state.get(n, {}) for g in optimizer.groups for n in g.names]
    states += [state for group in optimizer.groups for state in group.unnamed]
    names = ", ".join(dict.fromkeys(str(name) for state in states for name in state))
    size = describe_bytes(sum(tensor.nbytes for tensor in find_stored(states)))
    rates = (read_all(group.settings.get("lr")) for group in optimizer.groups)
    facts = [
        optimizer.kind,
        f"{size} of {names}" if names else "no state",
        "lr " + ", ".join("unknown" if rate is None else f"{float(rate):.3g}" for rate in rates),
    ]
    return "; ".join(filter(None, facts))
