"""The encoding of small values between ranks, and their all-gather over a process group.

A value is anything that JSON can hold, with tensors anywhere in it. Tuples come back as lists.
Pickle is not used, since bytes from the network must never run code.
"""

import io
import json
import math
from array import array
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from shoal._utils.torch_internals import c10d

WIDTH = 1024
_TENSOR = "\0tensor"  # The key of a tensor's placeholder in the JSON.
_SIZE_BYTES = 8


def encode(value: Any) -> bytes:
    """The total length, the JSON, a zero byte, and the tensors' bytes."""
    blobs: list[Any] = []

    def extract(tensor: Tensor) -> Any:
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        flat.view(tensor.shape).copy_(tensor.detach().to_dense())
        blobs.append(flat.view(torch.uint8).numpy() if len(flat) else b"")
        return {_TENSOR: [str(tensor.dtype).removeprefix("torch."), tensor.shape]}

    body = b"".join([json.dumps(value, default=extract).encode(), b"\0", *blobs])
    return (_SIZE_BYTES + len(body)).to_bytes(_SIZE_BYTES, "little") + body


def encoded_size(start: bytes) -> int:
    """The length of the message that begins with these bytes."""
    return int.from_bytes(start[:_SIZE_BYTES], "little")


def decode(message: bytes) -> Any:
    end = message.index(0, _SIZE_BYTES)
    blobs = io.BytesIO(message)
    blobs.seek(end + 1)

    def restore(entry: dict[str, Any]) -> Any:
        if _TENSOR not in entry:
            return entry
        dtype, shape = entry[_TENSOR]
        flat = torch.empty(math.prod(shape), dtype=getattr(torch, dtype), device="cpu")
        if len(flat):
            blobs.readinto(flat.view(torch.uint8).numpy().data)
        return flat.view(shape).detach()

    text = message[_SIZE_BYTES:end].decode()
    return json.loads(text, object_hook=restore) if "\\u0000" in text else json.loads(text)


class Comparison:
    """An asynchronous comparison of the ranks' messages, in an all-reduce of a fixed size.

    `launch(words)` starts an all-reduce in place, which takes each word's maximum.
    """

    def __init__(self, launch: Callable[[Tensor], Any], *messages: bytes) -> None:
        words = [(xxhash.xxh3_64_intdigest(each) >> 1, len(each)) for each in messages]
        flat = [word for digest, size in words for word in (digest, -digest, size, -size)]
        self._words = torch.frombuffer(array("q", flat), dtype=torch.int64)
        self.work = launch(self._words)

    def wait(self) -> list[int | None]:
        """For each message, None if it is equal on all ranks, or else a width for `AllGather`."""
        self.work.wait()
        return [
            None if high == -low else longest if longest <= -2 * shortest else -shortest
            for high, low, longest, shortest in self._words.view(-1, 4).tolist()
        ]


class AllGather:
    """An asynchronous all-gather of messages. It takes one collective if all fit in `width` bytes.

    `launch(outputs, input)` starts an all-gather of bytes, whose parts may differ in size.
    """

    def __init__(
        self, launch: Callable[[list[Tensor], Tensor], Any], ranks: int, message: bytes, width: int
    ) -> None:
        self._launch, self._message, self._width = launch, message, width
        self._heads, self.work = self._start(message[:width].ljust(width), [width] * ranks)

    def wait(self) -> list[Any]:
        """Every rank's value."""
        self.work.wait()
        messages = [head.numpy().tobytes() for head in self._heads]
        if any(sizes := [max(encoded_size(each) - self._width, 0) for each in messages]):
            tails, work = self._start(self._message[self._width :], sizes)
            work.wait()
            messages = [a + b.numpy().tobytes() for a, b in zip(messages, tails, strict=True)]
        return list(map(decode, messages))

    def _start(self, ours: bytes, sizes: list[int]) -> tuple[list[Tensor], Any]:
        buffer = torch.empty(len(ours) + sum(sizes), dtype=torch.uint8, device="cpu")
        own, *parts = buffer.split_with_sizes([len(ours), *sizes])
        own.numpy().data[:] = ours
        return parts, self._launch(parts, own)


def blocking_options() -> Any:
    options = c10d.AllgatherOptions()
    options.asyncOp = False
    return options


def all_gather(group: dist.ProcessGroup, value: Any, width: int = WIDTH) -> list[Any]:
    """Every rank's value."""

    def launch(outputs: list[Tensor], ours: Tensor) -> Any:
        return group.allgather([outputs], [ours], blocking_options())

    return AllGather(launch, group.size(), encode(value), width).wait()
