"""The device's collective library, which behaves as ProcessGroupNCCL does.

An asynchronous call runs on the group's own stream, after the work that is on the current stream at
its launch. `wait` makes the current stream wait, and not the host, and releases the call's tensors.
A blocking call runs on the current stream. A send ends only when its receive has begun, so ranks
that both send first deadlock unless they coalesce. A call that a peer never joins hangs until the
group is aborted or times out. The values travel over Gloo, on a thread.
"""

import functools
import itertools
import os
import queue
import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from shoal._utils.torch_internals import loopback_gloo_options, outside_modes

NAME = "simccl"
REDUCTIONS = {"SUM": torch.add, "AVG": torch.add, "MAX": torch.maximum, "MIN": torch.minimum}
REDUCTIONS["PRODUCT"] = torch.mul

tickets = itertools.count()
in_flight = {}  # By ticket, the group and an event that is set when the values have arrived.


def finish(ticket):
    """The device calls it before it uses a call's results. Returns a fault, or None."""
    group, arrived = in_flight.pop(ticket, (None, None))
    for _ in range(int(group.timeout.total_seconds() * 20) + 1) if group else ():
        if arrived.wait(0.05) or group.is_aborted:
            return None
    return group and "a collective timed out."


class Work(dist.Work):
    def __init__(self, group, event, results, is_ready):
        super().__init__()
        self._group, self._event, self._results = group, event, results
        self._is_ready = is_ready

    def wait(self, timeout=None):
        self._event.wait(torch.accelerator.current_stream(self._group.stream.device))
        self._group.stashed.pop(self._event, None)
        return True

    def is_completed(self):
        # The device may be locked, in a wait for a later call.
        return self._is_ready()

    def result(self):
        return self._results


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.timeout, self.is_aborted, self.stream = timeout, False, None
        self.stashed = {}  # The tensors of the calls that nobody has waited for.
        self._store, self._jobs, self._batch = store, queue.SimpleQueue(), None

    def getBackendName(self):
        return NAME

    def get_group_store(self):
        return self._store

    def set_timeout(self, timeout):
        self.timeout = timeout

    def abort(self):
        self.is_aborted = True

    def shutdown(self):
        """Lets the calls that peers still need finish."""
        if self.stream is not None and not self.is_aborted:
            self._jobs.put((lambda gloo: None, done := threading.Event()))
            done.wait(5)

    def allreduce(self, tensors, opts):
        return self._exchange(opts, tensors * self.size(), tensors, reduces=True)

    def reduce_scatter(self, outputs, inputs, opts):
        return self._exchange(opts, inputs[0], outputs, reduces=True)

    def reduce_scatter_single(self, output, input, opts):
        return self._exchange(opts, self._split(input), [output], reduces=True)

    def allgather(self, outputs, inputs, opts):
        return self._exchange(opts, inputs * self.size(), outputs[0])

    def all_gather_single(self, output, input, opts):
        return self._exchange(opts, [input] * self.size(), self._split(output))

    def alltoall(self, outputs, inputs, opts):
        return self._exchange(opts, inputs, outputs)

    def all_to_all_single(self, output, input, output_sizes, input_sizes, opts):
        sends, receives = self._split(input, input_sizes), self._split(output, output_sizes)
        return self._exchange(opts, sends, receives)

    def broadcast(self, tensors, opts):
        nothing, root = [tensors[0].new_empty(0)] * self.size(), opts.rootRank
        if self.rank() == root:
            others = tensors * self.size()
            return self._exchange(opts, [*others[:root], nothing[0], *others[root + 1 :]], nothing)
        return self._exchange(opts, nothing, [*nothing[:root], *tensors, *nothing[root + 1 :]])

    def send(self, tensors, peer, tag):
        return self._message("send", tensors[0], peer)

    def recv(self, tensors, peer, tag):
        return self._message("recv", tensors[0], peer)

    def _start_coalescing(self, device):
        self._batch = []

    def _end_coalescing(self, device):
        batch, self._batch = self._batch, None
        sends, receives = ([m for m in batch if m[0] == kind] for kind in ("send", "recv"))
        peers = [(kind, peer) for kind, _, peer in sends + receives]

        def transfer(gloo, sent, received):
            pairs = zip(peers, sent + received, strict=True)
            for work in [getattr(gloo, kind)([each], peer, 0) for (kind, peer), each in pairs]:
                work.wait()

        return self._launch([m[1] for m in sends], [m[1] for m in receives], transfer, True)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    alltoall_base = all_to_all_single

    def _message(self, kind, tensor, peer):
        if self._batch is not None:
            return self._batch.append((kind, tensor, peer))
        self._batch = [(kind, tensor, peer)]
        return self._end_coalescing(tensor.device)

    def _split(self, tensor, sizes=()):
        assert tensor.is_contiguous(), "Tensors must be contiguous"
        tensor = tensor.detach()
        return list(tensor.split(sizes) if sizes else tensor.view(-1).tensor_split(self.size()))

    def _exchange(self, opts, sends, outputs, reduces=False):
        """Sends a tensor to each rank. `outputs` has one for each, or one for their reduction."""
        op = reduces and next(k for k in REDUCTIONS if opts.reduceOp == getattr(dist.ReduceOp, k))

        def transfer(gloo, sent, results):
            parts = [torch.empty_like(results[0]) for _ in sent] if op else results
            sizes = [[each.nbytes for each in side] for side in (parts, sent)]
            data = torch.empty(sum(sizes[0]), dtype=torch.uint8)
            gloo.alltoall_base(data, torch.cat(list(map(_bytes, sent))), *sizes).wait()
            for part, values in zip(parts, data.split(sizes[0]), strict=True):
                _bytes(part).copy_(values)
            if op:
                total = functools.reduce(REDUCTIONS[op], parts)
                results[0].copy_(total / len(parts) if op == "AVG" else total)

        return self._launch(sends, outputs, transfer, opts.asyncOp)

    def _launch(self, inputs, outputs, transfer, is_async):
        tensors = [*inputs, *outputs]
        if any(tensor.is_cpu for tensor in tensors):
            raise RuntimeError("No backend type associated with device type cpu")
        if self.is_aborted:
            raise dist.DistBackendError("The communicator was aborted.")
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError("Tensors must be contiguous")
        current = torch.accelerator.current_stream(tensors[0].device)
        if self.stream is None:
            self.stream = torch.Stream(current.device)
            threading.Thread(target=self._serve, daemon=True).start()
        stream = self.stream if is_async else current
        stream.wait_stream(current)
        ticket, arrived = next(tickets), threading.Event()
        in_flight[ticket] = self, arrived
        with outside_modes(), stream:
            sent = [torch.ops.sim.send(tensor) for tensor in inputs]
            results = [torch.zeros(t.shape, dtype=t.dtype, device="cpu") for t in outputs]
            self._jobs.put((lambda gloo: transfer(gloo, sent, results), arrived))
            nothing = [(tensors[0].new_empty(0), torch.empty(0, device="cpu"))]
            for tensor, values in [*zip(outputs, results, strict=True), *nothing]:
                torch.ops.sim.receive(tensor, values, ticket)
        event = stream.record_event()
        if is_async:
            self.stashed[event] = tensors
        return Work(self, event, outputs, arrived.is_set)

    def _serve(self):
        """It must not free a tensor of the device, which may be locked while it waits for this."""
        limit = self.timeout + timedelta(seconds=1)
        options = limit if os.getenv("GLOO_SOCKET_IFNAME") else loopback_gloo_options(limit)
        try:
            # A store's wait holds its connection, which another group's thread may need first.
            gloo = dist.ProcessGroupGloo(self._store.clone(), self.rank(), self.size(), options)
            while True:
                job, arrived = self._jobs.get()
                job(gloo)
                arrived.set()
        except RuntimeError as error:  # A peer is gone, which NCCL does not notice.
            print(f"{NAME}: {error}", file=sys.stderr)


def _bytes(tensor):
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
