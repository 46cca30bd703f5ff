"""Shows what a checkpoint holds, and checks all its bytes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from shoal._utils.formatting import describe_bytes, describe_names
from shoal.checkpoint.format.model_folder import untied
from shoal.checkpoint.format.snapshot import SavedOptimizer, Snapshot
from shoal.checkpoint.format.stored import Stored
from shoal.checkpoint.format.values import find_stored, name_dtype, read_all
from shoal.checkpoint.readers import as_folder, find_save, list_every_save, list_steps, open_save
from shoal.errors import CheckpointError


def require_save(folder: Path, step: int | None) -> Path:
    if not (path := find_save(as_folder(folder), step)):
        found = "holds no checkpoint" if folder.exists() else "does not exist"
        raise CheckpointError(f"{folder} {found}. Give the folder that a run saves in.")
    return path


def show(folder: Path, step: int | None, with_tensors: bool) -> Iterator[str]:
    with open_save(path := require_save(folder, step), step) as snapshot:
        with snapshot.files.parsing(""):
            snapshot.check_files(0, 1)
            rows = list(_describe(snapshot))
        if len(steps := list_steps(path.parent)) > 1 and path in steps.values():
            rows.append(("all steps", ", ".join(map(str, steps))))
        yield str(path)
        yield from (f"  {label:<11}{_printable(text)}" for label, text in rows)
        firsts: dict[int, str] = {}
        for name, value in snapshot.model.items() if with_tensors else ():
            if isinstance(value, Stored):
                first = firsts.setdefault(id(value), name)
                tie = f", tied to {first}" if first != name else ""
                yield _printable(f"{name}  {name_dtype(value.dtype)} {list(value.shape)}{tie}")


def list_to_verify(folder: Path, step: int | None) -> list[Path]:
    latest, root = require_save(folder, step), as_folder(folder)
    others = [*list_steps(root).values(), *list_every_save(root)] if step is None else []
    return list(dict.fromkeys([*others, latest]))


def verify(path: Path, step: int | None) -> int:
    """Raises at the first damage. Returns the bytes of the tensors."""
    with open_save(path, step) as snapshot, snapshot.files.parsing(""):
        snapshot.check_files(0, 1)
        groups = [group for optimizer in snapshot.optimizers for group in optimizer.groups]
        contents = [
            *(getattr(snapshot, field.name) for field in fields(snapshot)),
            *(vars(each) for each in (*snapshot.optimizers, *groups, *snapshot.schedulers)),
        ]
        tensors = list(find_stored(contents))
        with snapshot.files.checking():
            for tensor in tensors:
                tensor.verify()
        return sum(tensor.nbytes for tensor in tensors)


def _describe(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    yield "saved by", snapshot.origin
    yield "step", str(snapshot.step)
    tensors = [value for value in untied(snapshot.model).values() if isinstance(value, Stored)]
    sizes = Counter[str]()
    for tensor in tensors:
        sizes[name_dtype(tensor.dtype)] += tensor.size
    counts = ", ".join(f"{count:,} {dtype}" for dtype, count in sizes.most_common())
    total = describe_bytes(sum(tensor.nbytes for tensor in tensors))
    yield "model", f"{len(tensors)} tensors, {total}: {counts}"
    for optimizer in snapshot.optimizers:
        yield "optimizer", _describe_optimizer(optimizer, snapshot)
    for scheduler in snapshot.schedulers:
        yield "scheduler", scheduler.kind or f"with {describe_names(scheduler.state, most=4)}"
    if snapshot.loss_scale:
        yield "loss scale", f"{snapshot.loss_scale['value']:g}"
    if (place := snapshot.position) and place["source"]:
        yield "data", f"{place['sample']} into epoch {place['epochs']} of {place['source']}"
    if snapshot.conditions:
        yield "trained on", "; ".join(f"{k}: {v}" for k, v in snapshot.conditions.items())
    if (extra := snapshot.extra) is not None:
        yield "extra", describe_names(extra, 8) if isinstance(extra, dict) else type(extra).__name__


def _describe_optimizer(optimizer: SavedOptimizer, snapshot: Snapshot) -> str:
    states = [snapshot.optimizer_state.get(n, {}) for g in optimizer.groups for n in g.names]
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


def _printable(text: str) -> str:
    """Names come from a file, and must not drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
