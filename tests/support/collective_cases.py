"""Random collectives, each checked against single-process PyTorch.

Every rank draws the same numbers, so each knows all ranks' inputs and works out what it must get.
"""

import functools
import math
import random
import warnings

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS += [torch.uint16, torch.uint32, torch.uint64]
COMPLEX = [torch.complex64, torch.complex128]
REDUCIBLE = [*FLOATS, *FLOAT8, *INTEGERS, *COMPLEX, torch.bool]
COPYABLE = [*REDUCIBLE, torch.float8_e8m0fnu, torch.float8_e4m3fnuz]

COMBINE = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def ops_for(dtype):
    if dtype.is_complex:
        return ["SUM", "AVG"]
    if dtype.is_floating_point:
        return ["SUM", "AVG", "PREMUL_SUM", "PRODUCT", "MIN", "MAX"]
    left_out = ["PREMUL_SUM", "AVG"] if dtype is torch.bool else ["PREMUL_SUM"]
    return [op for op in COMBINE if op not in left_out]


def factor_of(rank):
    return 0.5 + rank / 4


def reduce_op(op, rank):
    if op == "PREMUL_SUM":
        return dist._make_nccl_premul_sum(factor_of(rank))
    return getattr(ReduceOp, op)


def reduced(tensors, op, hosts):
    """In rank order within a host and then in host order, with narrow floats in float32."""
    dtype = tensors[0].dtype
    if dtype.is_complex:
        return torch.view_as_complex(reduced([*map(torch.view_as_real, tensors)], op, hosts))
    wide = torch.int64 if dtype in INTEGERS else dtype if dtype.itemsize > 2 else torch.float32
    values = [tensor.to(dtype if dtype is torch.bool else wide) for tensor in tensors]
    if op == "PREMUL_SUM":
        values = [value * factor_of(rank) for rank, value in enumerate(values)]
    fold = functools.partial(functools.reduce, COMBINE[op])
    total = fold(fold(values[rank] for rank in ranks) for ranks in hosts)
    if op == "AVG" and dtype in INTEGERS:
        total = torch.div(total.to(dtype).to(wide), len(tensors), rounding_mode="trunc")
    elif op == "AVG":
        total = total / torch.full_like(total, len(tensors))
    return total.to(dtype)


def raw(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8)


def assert_same_bits(actual, expected, what=""):
    assert actual.shape == expected.shape and actual.dtype == expected.dtype, what
    assert torch.equal(raw(actual), raw(expected)), f"{what}: {actual} is not {expected}"


class Case:
    """One random call. Shared choices come from `self.all`, and this rank's own from `self.own`."""

    def __init__(self, seed, group=None, allocate=None, longest=600):
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self.hosts = (group or dist.group.WORLD).endpoint.host.hosts
        self.all, self.own = random.Random(seed), random.Random(f"{seed} {self.rank}")
        self.generator = torch.Generator().manual_seed(seed)
        self.allocate, self.longest = allocate, longest
        self.dense = allocate is not None or self.all.random() < 0.5
        self.root = self.all.randrange(self.size)
        self.name = f"seed {seed}"
        self._expectations, self.works = [], []

    def choose(self, reduces, dtype=None, op=None):
        self.dtype = dtype or self.all.choice(REDUCIBLE if reduces else COPYABLE)
        self.op = (op or self.all.choice(ops_for(self.dtype))) if reduces else None
        self.name += f" {self.dtype} {self.op}"

    def shape(self):
        count = self.all.choice([0, 1, 3, *(self.all.randint(2, self.longest) for _ in range(5))])
        return self.all.choice([(count,), (count,), (count // 3, 3), (count // 10, 2, 5)])

    def values(self, shape):
        if self.dtype is torch.bool:
            return torch.rand(shape, generator=self.generator) < 0.5
        if self.dtype in INTEGERS:
            bound = 2 ** min(8 * self.dtype.itemsize, 60)
            return torch.randint(bound, shape, generator=self.generator).to(self.dtype)
        drawn = self.dtype if self.dtype.is_complex else torch.float64
        return torch.randn(shape, dtype=drawn, generator=self.generator).to(self.dtype)

    def everyones(self, shape):
        return [self.values(shape) for _ in range(self.size)]

    def tensor(self, values, expected=None):
        """A tensor that holds `values` and must end as `expected`, laid out as this rank likes."""
        layout = "dense" if self.dense else self.own.choice(["dense", "gaps", "reversed", "column"])
        shape, dtype = values.shape, values.dtype
        if layout == "dense":
            tensor = (self.allocate or torch.empty)(shape, dtype=dtype)
        elif layout == "reversed":
            tensor = torch.empty(shape[::-1], dtype=dtype).permute(*reversed(range(len(shape))))
        else:
            wider = (*shape, 3) if layout == "column" else (*shape[:-1], shape[-1] + 2)
            frame = torch.full((math.prod(wider) * dtype.itemsize,), 1, dtype=torch.uint8)
            frame = (
                frame.view(dtype).view(wider) if frame.numel() else torch.empty(wider, dtype=dtype)
            )
            view = (lambda f: f[..., 1]) if layout == "column" else (lambda f: f[..., 1:-1])
            tensor, untouched = view(frame), frame.clone()
            view(untouched).copy_(values if expected is None else expected)
            self._expectations.append((frame, untouched))
        tensor.copy_(values)
        self._expectations.append((tensor, values if expected is None else expected))
        return tensor

    def output(self, expected):
        return self.tensor(torch.ones(expected.shape).to(expected.dtype), expected)

    def reduced(self, tensors):
        return reduced(tensors, self.op, self.hosts)

    def call(self, function, *args, **kwargs):
        if self.op:
            kwargs["op"] = reduce_op(self.op, self.rank)
        asynchronous = self.own.random() < 0.5
        work = function(*args, group=self.group, async_op=asynchronous, **kwargs)
        if asynchronous:
            self.works.append(work)

    def coalesce(self, function, argument_lists):
        options = {"op": reduce_op(self.op, self.rank)} if self.op else {}
        device = self.all.choice([None, torch.device("cpu")])
        with dist._coalescing_manager(self.group, device, async_ops=True) as manager:
            for arguments in argument_lists:
                function(*arguments, group=self.group, **options)
        self.works.append(manager)

    def verify(self):
        for work in self.works:
            work.wait()
        for actual, expected in self._expectations:
            assert_same_bits(actual, expected, self.name)


def _in_place(case):
    inputs = case.everyones(case.shape())
    return case.tensor(inputs[case.rank], case.reduced(inputs))


def all_reduce(case):
    case.call(dist.all_reduce, _in_place(case))


def all_reduce_coalesced(case):
    case.call(dist.all_reduce_coalesced, [_in_place(case) for _ in range(case.all.randint(1, 4))])


def all_reduce_in_block(case):
    case.coalesce(dist.all_reduce, [[_in_place(case)] for _ in range(3)])


def reduce(case):
    inputs = case.everyones(case.shape())
    expected = case.reduced(inputs) if case.rank == case.root else None
    case.call(dist.reduce, case.tensor(inputs[case.rank], expected), group_dst=case.root)


def reduce_scatter(case):
    by_taker = [case.everyones(case.shape()) for _ in range(case.size)]
    inputs = [case.tensor(parts[case.rank]) for parts in by_taker]
    case.call(dist.reduce_scatter, case.output(case.reduced(by_taker[case.rank])), inputs)


def _reduce_scatter_pair(case):
    inputs = case.everyones((case.size, *case.shape()))
    return case.output(case.reduced(inputs)[case.rank]), case.tensor(inputs[case.rank])


def reduce_scatter_tensor(case):
    case.call(dist.reduce_scatter_tensor, *_reduce_scatter_pair(case))


def reduce_scatter_in_place(case):
    inputs = case.everyones((case.size, *case.shape()))
    expected = inputs[case.rank].clone()
    # The result lands on this rank's own part, or on one that a peer has yet to read.
    row = case.all.choice([case.rank, 0])
    expected[row] = case.reduced(inputs)[case.rank]
    tensor = case.tensor(inputs[case.rank], expected)
    case.call(dist.reduce_scatter_tensor, tensor[row], tensor)


def reduce_scatter_in_block(case):
    case.coalesce(dist.reduce_scatter_tensor, [_reduce_scatter_pair(case) for _ in range(3)])


def broadcast(case):
    inputs = case.everyones(case.shape())
    tensor = case.tensor(inputs[case.rank], inputs[case.root])
    case.call(dist.broadcast, tensor, group_src=case.root)


def all_gather(case):
    inputs = [case.values(case.shape()) for _ in range(case.size)]
    case.call(dist.all_gather, [*map(case.output, inputs)], case.tensor(inputs[case.rank]))


def _all_gather_pair(case):
    whole = case.values((case.size, *case.shape()))
    return case.output(whole), case.tensor(whole[case.rank])


def all_gather_tensor(case):
    case.call(dist.all_gather_into_tensor, *_all_gather_pair(case))


def all_gather_in_place(case):
    whole = case.values((case.size, *case.shape()))
    start, row = case.values(whole.shape), case.all.choice([case.rank, 0])
    start[row] = whole[case.rank]
    tensor = case.tensor(start, whole)
    case.call(dist.all_gather_into_tensor, tensor, tensor[row])


def all_gather_in_block(case):
    case.coalesce(dist.all_gather_into_tensor, [_all_gather_pair(case) for _ in range(3)])


def all_gather_coalesced(case):
    by_rank = [[case.values(case.shape()) for _ in range(2)] for _ in range(case.size)]
    outputs = [[*map(case.output, tensors)] for tensors in by_rank]
    case.call(dist.all_gather_coalesced, outputs, [*map(case.tensor, by_rank[case.rank])])


def gather(case):
    inputs = [case.values(case.shape()) for _ in range(case.size)]
    outputs = [*map(case.output, inputs)] if case.rank == case.root else None
    case.call(dist.gather, case.tensor(inputs[case.rank]), outputs, group_dst=case.root)


def scatter(case):
    parts = [case.values(case.shape()) for _ in range(case.size)]
    inputs = [*map(case.tensor, parts)] if case.rank == case.root else None
    case.call(dist.scatter, case.output(parts[case.rank]), inputs, group_src=case.root)


def all_to_all(case):
    table = [[case.values(case.shape()) for _ in range(case.size)] for _ in range(case.size)]
    outputs = [case.output(row[case.rank]) for row in table]
    case.call(dist.all_to_all, outputs, [*map(case.tensor, table[case.rank])])


def all_to_all_uneven(case):
    width, ranks = case.all.choice([1, 3]), range(case.size)
    table = [[case.values((case.shape()[0], width)) for _ in ranks] for _ in ranks]
    given, taken = table[case.rank], [row[case.rank] for row in table]
    output, sizes = case.output(torch.cat(taken)), ([*map(len, taken)], [*map(len, given)])
    case.call(dist.all_to_all_single, output, case.tensor(torch.cat(given)), *sizes)


def all_to_all_in_place(case):
    table = case.values((case.size, case.size, *case.shape()))
    tensor = case.tensor(table[case.rank], table[:, case.rank])
    case.call(dist.all_to_all_single, tensor, tensor)


def barrier(case):
    case.call(dist.barrier)


def messages(case):
    """Every rank sends to every rank, itself too, and posts its calls in an order of its own."""
    calls = []
    for sender in range(case.size):
        for receiver in range(case.size):
            for tag in range(2):
                values, extra = case.values(case.shape()), {"group": case.group, "tag": tag}
                if sender == case.rank:
                    calls.append((dist.isend, case.tensor(values), extra | {"group_dst": receiver}))
                if receiver == case.rank:
                    calls.append((dist.irecv, case.output(values), extra | {"group_src": sender}))
    case.own.shuffle(calls)
    case.works += [function(tensor, **options) for function, tensor, options in calls]


REDUCTIONS = [all_reduce, all_reduce_coalesced, all_reduce_in_block, reduce, reduce_scatter]
REDUCTIONS += [reduce_scatter_tensor, reduce_scatter_in_place, reduce_scatter_in_block]
COPIES = [broadcast, all_gather, all_gather_tensor, all_gather_in_place, all_gather_in_block]
COPIES += [all_gather_coalesced, gather, scatter, all_to_all, all_to_all_uneven]
COPIES += [all_to_all_in_place, barrier, messages]


def begin(form, seed, dtype=None, op=None, **options):
    """Makes the call, and returns the case, which is yet to be verified."""
    warnings.simplefilter("ignore", FutureWarning)  # Names that work in every torch we support.
    case = Case(seed, **options)
    case.name += f" {form.__name__}"
    case.choose(form in REDUCTIONS, dtype, op)
    form(case)
    return case


def check_random_calls(seeds, **options):
    """Every form in turn, with several calls in flight at once."""
    forms, pending = REDUCTIONS + COPIES, []
    for seed in seeds:
        pending.append(begin(forms[seed % len(forms)], seed, **options))
        while len(pending) > seed % 4:
            pending.pop(0).verify()
    for case in pending:
        case.verify()
