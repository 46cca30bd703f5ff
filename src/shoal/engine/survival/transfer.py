"""Lets ranks read one another's holdings, whichever ranks and shards those came from.

Each rank describes what it holds. A thread then answers the requests of the others, which read what
they need as they come to it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal._utils.torch_internals import outside_modes, tree_map_only
from shoal.checkpoint.format import values
from shoal.checkpoint.format.stored import windows
from shoal.checkpoint.save.holding import Holding
from shoal.comm.control import exchange
from shoal.comm.control.channel import Channel
from shoal.comm.network import wire
from shoal.errors import ShoalError
from shoal.optim.wrapper import State, StateArray, master_dtype
from shoal.sharding.layout.blocks import ABSENT_UNIT
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.layout.slices import Slicing

WEIGHTS, GRADIENT = "the weights", "the gradient"  # The other arrays have the state's names.
_REQUEST_TAG, _REPLY_TAG, _REQUEST_BYTES = 1 << 20, (1 << 20) + 1, 256


def pack(value: Any) -> Any:
    """Anything that a checkpoint can hold, as a value for `exchange.py`."""
    tensors: list[Tensor] = []

    def store(tensor: Tensor, _: str) -> str:
        tensors.append(tensor)
        return str(len(tensors) - 1)

    return [values.encode(value, "the state", store), tensors]


def unpack(packed: Any) -> Any:
    return values.decode(packed[0], {str(at): each for at, each in enumerate(packed[1])})


def describe(holding: Holding) -> dict[str, Any]:
    """Its state is a count of steps with the names of arrays, or else "whole"."""
    entries = []
    for index, spec in enumerate(holding.specs):
        span, state = holding.spans[index], holding.states.get(index) or {}
        arrays = [name for name, value in state.items() if isinstance(value, StateArray)]
        kept = [state["step"], arrays] if arrays else "whole" if state else None
        dtype = values.name_dtype(holding.weights[index].dtype)
        entries.append([span.start, span.stop, dtype, kept, _describe_slice(spec)])
    return {"rank": holding.rank, "ranks": holding.ranks, "entries": entries}


@dataclass(frozen=True)
class Offer:
    """A holding of some rank's."""

    holder: int
    position: int  # Among that rank's.
    description: dict[str, Any]

    def span(self, index: int) -> range:
        return range(*self.description["entries"][index][:2])

    def dtype(self, index: int) -> torch.dtype:
        return values.find_dtype(self.description["entries"][index][2])

    def state(self, index: int) -> Any:
        return self.description["entries"][index][3]

    def has_slice(self, index: int, spec: ParameterSpec) -> bool:
        return bool(self.description["entries"][index][4][0] == _describe_slice(spec)[0])

    def spec(self, index: int, like: ParameterSpec) -> ParameterSpec:
        runs, axes, is_first_copy, is_absent = self.description["entries"][index][4]
        if not (runs or like.is_sliced):
            return replace(like, is_first_copy=is_first_copy)
        ranges = tuple(tuple(range(*run) for run in each) for each in runs or ())
        slicing = Slicing(like.full_shape, ranges) if runs else Slicing.whole(like.full_shape)
        unit = ABSENT_UNIT if is_absent else ""
        fields: dict[str, Any] = {"axes": tuple(axes), "is_first_copy": is_first_copy, "unit": unit}
        return replace(like, shape=slicing.shape, slicing=slicing, **fields)


class Reader:
    """Reads the parts of a model that `specs` describe, from the nearest offers."""

    def __init__(
        self,
        channel: Channel,
        own: Sequence[Holding],
        offers: Sequence[Offer],
        specs: Sequence[ParameterSpec],
    ) -> None:
        self._rank, self._own, self._specs = channel.rank, own, specs
        near = channel.control.host.ranks
        self._offers = sorted(offers, key=lambda o: (o.holder != self._rank, o.holder not in near))

    def is_from_rank_zero(self, index: int) -> bool:
        return False

    def read(self, index: int, span: range) -> Tensor:
        """The weights, or the master weights if there are any."""
        offer, part = next(self._cover(index, span), (None, None))
        if offer and part == span and offer.holder == self._rank:
            return _join(_read(self._own[offer.position], index, WEIGHTS, span)).cpu()
        out = torch.empty(len(span), dtype=self.dtype(index), device="cpu")
        self.read_into(index, WEIGHTS, span, out)
        return out

    def dtype(self, index: int) -> torch.dtype:
        dtypes = [each.dtype(index) for each in self._find(index)]
        return max(dtypes, key=lambda each: each.itemsize, default=self._specs[index].dtype)

    def read_into(self, index: int, name: str, span: range, out: Tensor) -> None:
        for offer, part in self._cover(index, span):
            wide = master_dtype(self._specs[index].dtype)
            dtype = offer.dtype(index) if name == WEIGHTS else wide
            for window in windows(part):
                target = out[window.start - span.start : window.stop - span.start]
                if offer.holder == self._rank:
                    chunks = _read(self._own[offer.position], index, name, window)
                    target.copy_(_join(chunks))
                    continue
                is_direct = target.is_cpu and target.dtype == dtype
                received = (
                    target if is_direct else torch.empty(len(window), dtype=dtype, device="cpu")
                )
                _request(offer, index, name, window.start, window.stop)
                dist.recv(received, offer.holder, tag=_REPLY_TAG)
                if not is_direct:
                    target.copy_(received)

    def read_state(self, index: int, device: torch.device) -> State:
        """As `OptimizerWrapper.replace_state` takes it."""
        if not (offer := next((each for each in self._find(index) if each.state(index)), None)):
            return {}
        if offer.state(index) != "whole":
            steps, names = offer.state(index)
            return {"step": steps} | {name: _Array(self, index, name) for name in names}
        if offer.holder == self._rank:
            message = _encode_state(self._own[offer.position], index)
        else:
            _request(offer, index, "", 0, 0)
            dist.recv(
                size := torch.zeros(1, dtype=torch.int64, device="cpu"),
                offer.holder,
                tag=_REPLY_TAG,
            )
            dist.recv(buffer := wire.empty(int(size)), offer.holder, tag=_REPLY_TAG)
            message = buffer.numpy().tobytes()
        return {  # Torch counts steps on the host.
            name: value if name == "step" else tree_map_only(Tensor, lambda t: t.to(device), value)
            for name, value in unpack(exchange.decode(message)).items()
        }

    def _find(self, index: int) -> list[Offer]:
        spec = self._specs[index]
        return [each for each in self._offers if each.span(index) and each.has_slice(index, spec)]

    def _cover(self, index: int, span: range) -> Iterator[tuple[Offer, range]]:
        offers, at = self._find(index), span.start
        while at < span.stop:
            offer = next(each for each in offers if at in each.span(index))
            yield offer, range(at, at := min(offer.span(index).stop, span.stop))


@dataclass(frozen=True)
class _Array:
    reader: Reader
    index: int
    name: str

    def read_into(self, span: range, out: Tensor) -> None:
        self.reader.read_into(self.index, self.name, span, out)


@contextmanager
def serving(channel: Channel, own: Sequence[Holding]) -> Iterator[None]:
    """All ranks enter it, inside a collective call. It ends once all have read what they need."""

    def serve() -> None:
        with suppress(ShoalError), outside_modes():
            try:
                while _answer(own):
                    pass
            except Exception as error:
                channel.control.abort(error)

    server = wire.spawn("holdings", serve) if channel.size > 1 else None
    yield
    channel.barrier()
    if server:
        _send(exchange.encode(None), (channel.rank + 1) % channel.size)
        while server.is_alive():
            channel.control.check()
            server.join(0.05)


def _answer(own: Sequence[Holding]) -> bool:
    reader = dist.recv(buffer := wire.empty(_REQUEST_BYTES), tag=_REQUEST_TAG)
    if not (request := exchange.decode(buffer.numpy().tobytes())):
        return False
    position, index, name, start, stop = request
    if name:
        replies = [_join(_read(own[position], index, name, range(start, stop))).cpu()]
    else:
        message = torch.frombuffer(
            bytearray(_encode_state(own[position], index)), dtype=torch.uint8
        )
        replies = [torch.tensor([len(message)], device="cpu"), message]
    for reply in replies:
        dist.send(reply, reader, tag=_REPLY_TAG)
    return True


def _request(offer: Offer, *request: Any) -> None:
    _send(exchange.encode([offer.position, *request]), offer.holder)


def _send(request: bytes, peer: int) -> None:
    padded = bytearray(request.ljust(_REQUEST_BYTES))
    dist.send(torch.frombuffer(padded, dtype=torch.uint8), peer, tag=_REQUEST_TAG)


def _read(holding: Holding, index: int, name: str, span: range) -> Iterator[Tensor]:
    if name not in (WEIGHTS, GRADIENT):
        state: StateArray = holding.states[index][name]
        return state.read(span)
    array = (holding.weights if name == WEIGHTS else holding.gradients)[index]
    return iter([array[span.start - holding.spans[index].start :][: len(span)]])


def _join(chunks: Iterator[Tensor]) -> Tensor:
    parts = list(chunks)
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _encode_state(holding: Holding, index: int) -> bytes:
    return exchange.encode(pack(holding.states[index]))


def _describe_slice(spec: ParameterSpec) -> list[Any]:
    is_whole = spec.slicing == Slicing.whole(spec.full_shape)
    runs = (
        None
        if is_whole
        else [[[run.start, run.stop] for run in each] for each in spec.slicing.runs]
    )
    return [runs, list(spec.axes), spec.is_first_copy, spec.is_absent]
