"""Writes and parses a checkpoint's manifest, which `docs/checkpoint-format.md` specifies.

Each rank describes its own file in a rank manifest, and `merge` joins those into the manifest.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from shoal._utils.formatting import describe_bytes
from shoal.checkpoint.format import quantized
from shoal.checkpoint.format.contents import (
    Checkpoint,
    SavedGroup,
    SavedMethod,
    SavedOptimizer,
    SavedScheduler,
)
from shoal.checkpoint.format.files import MAX_METADATA_BYTES, Files
from shoal.checkpoint.format.stored import Piece, StoredTensor, as_count, as_shape, whole_box
from shoal.checkpoint.format.tensor_files import DIGITS, BlockStorage, WriteItem, Written, checksum
from shoal.checkpoint.format.values import decode, find_dtype, name_dtype
from shoal.errors import CheckpointError
from shoal.sharding.layout.slices import Box

NAME = "manifest.json"
VERSION = 2
OPENING = b'{"format":"shoal","version":'

_FIRST_LINE = re.compile(re.escape(OPENING) + rb'(\d{1,9}),(?:"checksum":"(\w{%d})",\n)?' % DIGITS)

Json = dict[str, Any]


def file_of(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def make_rank_manifest(
    rank: int, items: Sequence[WriteItem], written: Written, state: Json
) -> bytes:
    tensors: Json = {}
    for item in items:
        offset, checksums = written.locations[item.name]
        run = {"start": item.run.start, "count": len(item.run)}
        piece: Json = {"file": rank, "offset": offset, **run, "checksums": checksums}
        piece |= {"box": [item.box.offset, item.box.shape]} if item.box else {}
        entry = {"dtype": name_dtype(item.dtype), "shape": item.shape, "pieces": []}
        tensors.setdefault(item.key, entry)["pieces"] += [piece] * bool(item.run)
    file = {"size": written.size, "header": [len(written.header), checksum(written.header)]}
    return _dump({"file": file, "tensors": tensors, "state": state})


def merge(rank_manifests: Sequence[bytes]) -> bytes:
    """Takes the rank manifests in rank order. Rank 0's has the state that all ranks share."""
    parsed = [json.loads(each) for each in rank_manifests]
    contents = parsed[0]["state"] | {"files": [each["file"] for each in parsed]}
    contents["generators"] = [each["state"]["generators"] for each in parsed]
    tensors = contents["tensors"] = parsed[0]["tensors"]
    states = {contents.pop("worker"): contents["optimizer_state"]}
    for each in parsed[1:]:
        states.setdefault(each["state"]["worker"], {}).update(each["state"]["optimizer_state"])
        for key, theirs in each["tensors"].items():
            ours = tensors.setdefault(key, theirs | {"pieces": []})
            assert (ours["dtype"], ours["shape"]) == (theirs["dtype"], theirs["shape"])
            ours["pieces"] += theirs["pieces"]
    contents["worker_states"] = list(states.values())[1:]
    rest = _dump(contents)[1:] + b"\n"
    text = OPENING + f'{VERSION},"checksum":"{checksum(rest)}",\n'.encode() + rest
    if len(text) > MAX_METADATA_BYTES:
        raise CheckpointError(
            f"The manifest would take {describe_bytes(len(text))}, and the limit is "
            f"{describe_bytes(MAX_METADATA_BYTES)}. Put the large parts of extra in tensors."
        )
    return text


def read(files: Files) -> Checkpoint:
    text = files.read_whole(NAME)
    first = _FIRST_LINE.match(text)
    if first and int(first[1]) > VERSION:
        raise files.damaged(
            NAME,
            f"has format version {int(first[1])}, and this Shoal reads up to {VERSION}, so it "
            "needs a newer Shoal",
        )
    is_intact = first and first[2] == checksum(memoryview(text)[first.end() :]).encode()
    if not first or not is_intact or int(first[1]) < 1:
        raise files.damaged(NAME, "has been altered or cut short: it does not match its checksum")
    with files.parsing(NAME):
        return _read_checkpoint(files, json.loads(text))


def _read_checkpoint(files: Files, contents: Json) -> Checkpoint:
    sizes = [as_count(file["size"]) for file in contents["files"]]
    extents: dict[int, list[range]] = defaultdict(list)
    tensors = {
        key: _read_tensor(files, key, entry, extents) for key, entry in contents["tensors"].items()
    }
    # No byte may belong to two tensors, so the tensors cannot be larger than the files.
    for rank, used in extents.items():
        used.sort(key=lambda extent: extent.start)
        overlap = any(one.stop > other.start for one, other in itertools.pairwise(used))
        if overlap or used[-1].stop > sizes[rank]:
            raise ValueError(f"pieces overlap in {file_of(rank)}, or lie beyond its end")
    for key, description in contents.get("quantized", {}).items():
        tensors[key] = quantized.as_dense(tensors[key], description)
    value = partial(decode, tensors=tensors)

    def by_name(entries: Json) -> Json:
        return {name: value(encoded) for name, encoded in entries.items()}

    def group(entry: Json) -> SavedGroup:
        initial = value(entry.get("initial"))
        return SavedGroup(value(entry["settings"]), entry["parameters"], initial=initial)

    if contents["version"] == 1:
        added = {"outside": {}, "other_buffers": {}, "schedule_steps": contents["step"]}
        contents = added | contents

    optimizers = [
        SavedOptimizer(
            str(entry["kind"]),
            list(map(group, entry["groups"])),
            {**value(entry["shared"])},
            {**value(entry.get("own", {}))},
        )
        for entry in contents["optimizers"]
    ]
    return Checkpoint(
        files=files,
        origin=f"Shoal (format {contents['version']}), {len(sizes)}-rank job, {contents['time']}",
        step=as_count(contents["step"]),
        model=by_name(contents["model"]),
        outside=by_name(contents["outside"]),
        buffers=list(contents["buffers"]),
        other_buffers=by_name(contents["other_buffers"]),
        left_out=list(map(str, contents["left_out"])),
        compute_dtypes={name: find_dtype(dtype) for name, dtype in contents["masters"].items()},
        optimizers=optimizers,
        optimizer_state=by_name(contents["optimizer_state"]),
        worker_states=list(map(by_name, contents.get("worker_states", ()))),
        methods=_read_methods(contents.get("methods", {}), tensors),
        schedulers=[
            SavedScheduler(str(s["kind"]), value(s["state"]), value(s.get("initial")))
            for s in contents["schedulers"]
        ],
        schedule_steps=as_count(contents["schedule_steps"]),
        loss_scale=contents["loss_scale"],
        position=contents["position"],
        generators=value(contents["generators"]),
        conditions=dict(contents["conditions"]),
        hugging_face=dict(contents["hugging_face"]),
        extra=value(contents["extra"]),
        check_files=partial(_check_files, files, contents["files"]),
    )


def _read_methods(counts: Json, tensors: dict[str, StoredTensor]) -> dict[str, SavedMethod]:
    methods = {name: SavedMethod(as_count(count), {}) for name, count in counts.items()}
    for key in (key for key in tensors if key.startswith("methods/")):
        _, method, array, parameter = key.split("/", 3)
        if len(tensors[key].shape) != 2 or not tensors[key].shape[0]:
            raise ValueError(f"{key} has no copies")
        methods[method].arrays.setdefault(parameter, {})[array] = tensors[key]
    return methods


def _read_tensor(
    files: Files, key: str, entry: Json, extents: dict[int, list[range]]
) -> StoredTensor:
    dtype, shape, pieces = find_dtype(entry["dtype"]), as_shape(entry["shape"]), []
    for piece in entry["pieces"]:
        rank, offset = as_count(piece["file"]), as_count(piece["offset"])
        start, count = as_count(piece["start"]), as_count(piece["count"])
        extents[rank].append(extent := range(offset, offset + count * dtype.itemsize))
        checksums = piece["checksums"]
        storage = BlockStorage(files, file_of(rank), key, extent, dtype.itemsize, checksums)
        box = Box(*map(as_shape, piece["box"])) if "box" in piece else whole_box(shape)
        pieces.append(Piece(box, range(start, start + count), storage))
    return StoredTensor(dtype, shape, pieces)


def _check_files(files: Files, entries: Sequence[Json], rank: int, ranks: int) -> None:
    for number in range(rank, len(entries), ranks):
        name, entry = file_of(number), entries[number]
        if (size := files.size(name)) != entry["size"]:
            what = "been cut short" if size < entry["size"] else "grown"
            raise files.damaged(name, f"has {what}: it has {size:,} bytes, not {entry['size']:,}")
        length, expected = entry["header"]
        if checksum(files.read(name, 0, as_count(length))) != expected:
            raise files.damaged(name, "has been altered: its header does not match its checksum")


def _dump(value: Json) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()
