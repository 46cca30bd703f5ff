"""Hierarchical collectives: phases within each host, and transfers between hosts.

Data that several ranks of a host need or reduce cross the network once, between the hosts' leaders.
Data for one rank go straight to it. Sums run in rank order within a host and then in host order, so
an element's sum does not depend on its position or on the tensor's size.
"""

import itertools
import struct
from collections.abc import Iterable, Sequence

import torch

from shoal import _native
from shoal._native import Buffer, Call, Element, Fault, Kind, Op
from shoal.comm.network import wire
from shoal.comm.network.wire import Wire, as_buffer, empty
from shoal.comm.transport import HostTransport

SLICED = 64 << 10  # From this many bytes, each host reduces a part of an all-reduce.
TREE_HOSTS = 8  # From so many, small integer all-reduces do not go from each host to every other.

_ALIGN = 64  # Parts are multiples of this many bytes, so that no element is divided.
_FINGERPRINT = struct.Struct("QQ")
_NARROW = {
    Element.FLOAT16: torch.float16,
    Element.BFLOAT16: torch.bfloat16,
    Element.FLOAT8_E4M3FN: torch.float8_e4m3fn,
    Element.FLOAT8_E5M2: torch.float8_e5m2,
}

Range = tuple[int, int]  # An offset and a size, in bytes.


class Collectives:
    # An engine's calls always match, so hosts skip the round trip that compares them. And it asks
    # for a narrow dtype in order to save traffic, so partial sums are rounded to that.
    serves_engine = False

    def __init__(self, native: HostTransport, link: Wire) -> None:
        self._native, self._wire, host = native, link, native.host
        self._rank, self._size = host.rank, len(host.global_ranks)
        self._hosts, self._local = host.hosts, host.ranks
        self._here = host.hosts.index(host.ranks)  # This host's index.
        self._is_leader = host.local_rank == 0
        self._other_leaders = {h: ranks[0] for h, ranks in enumerate(host.hosts) if h != self._here}

    def run(self, call: Call) -> None:
        self._native.check()
        self._native.log(call)
        call.protect_inputs()
        if not self.serves_engine:
            self._require_agreement(call)
        if call.kind is Kind.ALL_REDUCE:
            self._all_reduce(call, call.send_buffer(0), call.recv_buffer(0))
            return
        sends = [call.send_buffer(peer) for peer in range(self._size)]
        receives = [call.recv_buffer(peer) for peer in range(self._size)]
        if call.kind in (Kind.REDUCE, Kind.REDUCE_SCATTER):
            self._reduce_scatter(call, sends, receives[0])
        elif call.kind is Kind.ALL_GATHER:
            self._all_gather(sends[0], receives)
        elif call.kind is Kind.BROADCAST:
            self._broadcast(receives[call.root], call.root)
        elif call.kind is not Kind.BARRIER:
            self._all_to_all(sends, receives)

    def _require_agreement(self, call: Call) -> None:
        fingerprints = self._gather_fingerprints(call.signature(), call.size_checksum())
        signatures, balances = zip(*fingerprints, strict=True)
        if len(set(signatures)) > 1 or sum(balances) % 2**64:
            self._native.set_note(call.describe())
            self._gather_fingerprints(0, 0)  # A barrier, so that every note has been written.
            self._native.abort(b"", Fault.MISMATCHED)
            raise _native.Broken

    def _gather_fingerprints(self, signature: int, balance: int) -> Iterable[tuple[int, ...]]:
        table, width = empty(_FINGERPRINT.size * self._size), _FINGERPRINT.size
        memory = table.numpy().data
        _FINGERPRINT.pack_into(memory, self._rank * width, signature, balance)
        rows = _split(as_buffer(table), [width] * self._size)
        self._all_gather(rows[self._rank], rows)
        return _FINGERPRINT.iter_unpack(memory)

    # Copies

    def _all_gather(self, ours: Buffer, parts: list[Buffer]) -> None:
        self._phase(Kind.ALL_GATHER, [ours], [parts[rank] for rank in self._local])
        by_host = self._join_by_host(parts)
        self._exchange([by_host[self._here]] * len(by_host), by_host)
        self._local_broadcast(Buffer.join([by_host[host] for host in self._other_leaders]))

    def _broadcast(self, tensor: Buffer, root: int) -> None:
        count = len(self._hosts)
        first = next(host for host, ranks in enumerate(self._hosts) if root in ranks)
        if self._here == first:
            self._local_broadcast(tensor, self._local.index(root))
        # A binomial tree: the hosts that have the tensor double in each round.
        distance, reached = (self._here - first) % count, 1
        while self._is_leader and reached < count:
            if distance < reached and distance + reached < count:
                self._wire.exchange({self._hosts[(self._here + reached) % count][0]: tensor}, {})
            elif reached <= distance < 2 * reached:
                self._wire.exchange({}, {self._hosts[(self._here - reached) % count][0]: tensor})
            reached *= 2
        if self._here != first:
            self._local_broadcast(tensor)

    def _all_to_all(self, sends: list[Buffer], receives: list[Buffer]) -> None:
        local = self._local
        self._phase(Kind.ALL_TO_ALL, [sends[r] for r in local], [receives[r] for r in local])
        remote = [rank for rank in range(self._size) if rank not in local]
        self._wire.exchange({r: sends[r] for r in remote}, {r: receives[r] for r in remote})

    # Reductions

    def _all_reduce(self, call: Call, source: Buffer, target: Buffer) -> None:
        count = len(self._hosts)
        is_exact = call.element is Element.INT64 and call.op in (Op.SUM, Op.MAX)
        if is_exact and count >= TREE_HOSTS and 0 < source.size < SLICED:
            self._all_reduce_in_tree(call, source, target)
            return
        for offset in range(0, source.size, wire.WINDOW):
            ours, result = source.slice(offset, wire.WINDOW), target.slice(offset, wire.WINDOW)
            # Between two hosts, parts save no traffic unless the sums are wider than the results.
            if ours.size < SLICED or (count == 2 and not self._narrow(call)):
                self._reduce(call, ours, [(0, ours.size)] * count, result)
            else:
                width = -(-ours.size // (count * _ALIGN)) * _ALIGN
                parts = _split(result, [width] * count)
                self._reduce(call, ours, _ranges(parts), parts[self._here])
                self._exchange([parts[self._here]] * count, parts)
            self._local_broadcast(result)

    def _all_reduce_in_tree(self, call: Call, source: Buffer, target: Buffer) -> None:
        """A binomial tree. Integers have the same sum in any order."""
        memory = empty(2 * source.size)
        total, theirs = _split(as_buffer(memory), [source.size] * 2)
        outputs = [total] if self._is_leader else []
        self._native.run(
            self._native.phase(Kind.REDUCE, [source], outputs, 0, 0, call.element, call.op, 1.0)
        )
        distance = 1
        while self._is_leader and distance < len(self._hosts):
            if self._here & distance:
                self._wire.exchange({self._hosts[self._here - distance][0]: total}, {})
                break
            if self._here + distance < len(self._hosts):
                self._wire.exchange({}, {self._hosts[self._here + distance][0]: theirs})
                _native.reduce(call.element, call.op, self._size, [total, theirs], total)
            distance *= 2
        self._broadcast(total, self._hosts[0][0])
        total.copy_to(target)

    def _reduce_scatter(self, call: Call, parts: list[Buffer], target: Buffer) -> None:
        receivers = sum(1 for part in parts if part.size)
        step = max(wire.WINDOW // max(receivers, 1) // _ALIGN, 1) * _ALIGN
        for offset in range(0, max(part.size for part in parts), step):
            windows = [part.slice(offset, step) for part in parts]
            by_host, result = self._join_by_host(windows), target.slice(offset, step)
            if len(self._local) == 1:
                self._reduce(call, Buffer.join(by_host), _ranges(by_host), result)
                continue
            total = empty(by_host[self._here].size if self._is_leader else 0)
            self._reduce(call, Buffer.join(by_host), _ranges(by_host), as_buffer(total))
            shares = _split(as_buffer(total), [windows[rank].size for rank in self._local])
            self._phase(Kind.SCATTER, shares if self._is_leader else [], [result], root=0)

    def _reduce(self, call: Call, ours: Buffer, ranges: list[Range], result: Buffer) -> None:
        """Reduces `ours` over all ranks. Each leader's `result` gets its host's range of that."""
        element, narrow = call.element, self._narrow(call)
        if narrow:  # Sums stay in float32 until the last of them, as on one host.
            upcast = wire.packed(ours).view(narrow).float()
            element, ours, growth = Element.FLOAT32, as_buffer(upcast), 4 // narrow.itemsize
            ranges = [(offset * growth, size * growth) for offset, size in ranges]
        if len(self._local) > 1 or call.op is Op.PREMUL_SUM or ours.memory() is None:
            partial = empty(ours.size if self._is_leader else 0)
            op: Op = Op.SUM if call.op is Op.AVG else call.op
            outputs = [as_buffer(partial)] if self._is_leader else []
            phase = self._native.phase(Kind.REDUCE, [ours], outputs, 0, 0, element, op, call.factor)
            self._native.run(phase)
            ours = as_buffer(partial)
        if not self._is_leader:
            return

        size, count = ranges[self._here][1], len(self._hosts)
        scratch = empty(size * count)
        partials = _split(as_buffer(scratch), [size] * count)
        self._exchange([ours.slice(*each) for each in ranges], partials)
        if size == 0:
            return
        direct = not narrow and result.memory() is not None
        total = result if direct else partials[self._here]
        partials[self._here] = ours.slice(*ranges[self._here])
        op = Op.SUM if call.op is Op.PREMUL_SUM else call.op
        _native.reduce(element, op, self._size, partials, total)
        if narrow:
            rounded = wire.packed(total).view(torch.float32).to(narrow)
            total = as_buffer(rounded)
        if not direct:
            total.copy_to(result)

    def _narrow(self, call: Call) -> torch.dtype | None:
        """The call's dtype, if its partial sums are wider."""
        return None if self.serves_engine else _NARROW.get(call.element)

    # Building blocks

    def _phase(
        self, kind: Kind, inputs: list[Buffer], outputs: list[Buffer], root: int = -1
    ) -> None:
        self._native.run(self._native.phase(kind, inputs, outputs, root))

    def _local_broadcast(self, tensor: Buffer, local_root: int = 0) -> None:
        if len(self._local) > 1:
            is_root = self._local[local_root] == self._rank
            self._phase(Kind.BROADCAST, [tensor] if is_root else [], [tensor], local_root)

    def _exchange(self, sends: list[Buffer], receives: list[Buffer]) -> None:
        """An all-to-all among the leaders. Both lists are by host."""
        if self._is_leader:
            peers = self._other_leaders.items()
            self._wire.exchange({r: sends[h] for h, r in peers}, {r: receives[h] for h, r in peers})

    def _join_by_host(self, parts: list[Buffer]) -> list[Buffer]:
        return [Buffer.join([parts[rank] for rank in ranks]) for ranks in self._hosts]


def _split(whole: Buffer, sizes: Sequence[int]) -> list[Buffer]:
    offsets = itertools.accumulate(sizes, initial=0)
    return [whole.slice(offset, size) for offset, size in zip(offsets, sizes, strict=False)]


def _ranges(parts: Sequence[Buffer]) -> list[Range]:
    """The parts' ranges in their concatenation."""
    offsets = itertools.accumulate((part.size for part in parts), initial=0)
    return [(offset, part.size) for offset, part in zip(offsets, parts, strict=False)]
