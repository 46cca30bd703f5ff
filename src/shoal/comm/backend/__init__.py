"""The "shoal" backend of torch.distributed: a `ProcessGroup` over the native core.

It may import `comm.network`, `comm.transport` and the layers below them, but not `comm.control`.

To add a collective, follow the path that a call takes:

1. `process_group.py`: override torch's method, and pass its tensors to `_launch` with a `Kind`.
   A new form of an existing collective, such as a coalesced one, needs nothing more. If torch
   lacks the call, add a public function too, and handle tensors for which `_launch` returns None.
2. `csrc/comm/call.h`: add the `Kind` and its row of `kTraits`, which says who sends to whom.
3. `csrc/python/call_builder.cpp` checks the arguments and makes a buffer for each peer, and
   `csrc/comm/collectives.cpp` moves the data within a host. The traits cover transfers from or to
   all ranks or one root. Any other pattern, such as a scan, needs code there and in `call.cpp`.
4. `comm/network/collectives.py`: add a branch to `run`, for groups that span hosts. Without one,
   the call runs as an all-to-all, which is wrong for a reduction.
5. `tests/support/collective_cases.py`: add a case. The conformance suite runs it on every path.
   `tests/csrc/stress.cpp` has its own expected values.
"""
