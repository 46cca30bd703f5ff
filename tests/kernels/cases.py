"""What any backend of `ops.py` must do. Each case compares operators with `reference.py` in fp64.

A case is a function of a `Trial`, which has the device, the dtype and the layout of the inputs.
"""

import math
from itertools import pairwise, product
from unittest import mock

import torch

from shoal.kernels import ops, reference

INT32, INT64 = torch.iinfo(torch.int32), torch.iinfo(torch.int64)
LAYOUTS = ["dense", "padded", "transposed"]
# A number is the dimension along which a tensor spans more than 2**31 elements.
FAR_LAYOUTS = [0, 1, 2]
FP32_ERROR = 4e-6  # Of a whole operator, as a fraction of its largest result.


class Trial:
    def __init__(self, device, dtype, layout):
        self.device, self.dtype, self.layout = device, dtype, layout
        self.generator = torch.Generator().manual_seed(0)
        self.results, self.buffers = [], []
        if layout in FAR_LAYOUTS:
            self.far, self.used = torch.empty(2**31 + 2**25, dtype=dtype, device=device), 0

    def draw(self, *shape, scale=1.0, dtype=None, writable=False):
        values = torch.randn(shape, generator=self.generator) * scale
        return self.place(values.to(dtype or self.dtype), writable)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)

    def place(self, values, writable=False):
        """A copy on the device, in the trial's layout."""
        shape, rank = values.shape, values.dim()
        if self.layout == "transposed" and rank > 1 and not writable:
            return values.mT.contiguous().to(self.device).mT
        if self.layout in FAR_LAYOUTS and self.layout < rank - 1 and values.dtype == self.dtype:
            strides = list(values.contiguous().stride())
            strides[self.layout] = (2**31 + 2**20) // max(shape[self.layout] - 1, 1) | 1
            start, self.used = self.used, self.used + values.numel()
            return self.far.as_strided(shape, strides, start).copy_(values)
        if self.layout != "padded":
            return values.to(self.device, copy=True)
        # Unaligned, with a margin on every side, and with heads before tokens as in a cache.
        order = [0, 2, 1, 3] if rank == 4 else list(range(rank))
        poison = math.nan if values.is_floating_point() else INT32.max
        sizes = [shape[dim] + 3 for dim in order]
        buffer = torch.full(sizes, poison, dtype=values.dtype, device=self.device).permute(order)
        inner = tuple(slice(1, size + 1) for size in shape)
        if values.is_floating_point():
            self.buffers.append((buffer, inner))
        return buffer[inner].copy_(values)

    def expect(self, actual, expected, roundings=0, floor=0.0):
        """`actual` is `expected` rounded once, but for `roundings` of intermediate values.

        Errors are relative to the largest result, or to `floor` if terms of that size may cancel.
        """
        self.results.append(actual := actual.cpu().clone())
        expected = expected.detach()
        largest = max(
            floor, expected.nan_to_num(0, 0, 0).abs().max().item() if actual.numel() else 0
        )
        limits = torch.finfo(actual.dtype)
        slack = FP32_ERROR + roundings * torch.finfo(self.dtype).eps / 2
        atol = slack * largest + limits.smallest_normal * limits.eps
        torch.testing.assert_close(
            actual.double(), expected, rtol=limits.eps / 2, atol=atol, equal_nan=True
        )

    def expect_equal(self, actual, expected):
        self.results.append(actual.cpu().clone())
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)


def run(name, device, dtype, layout):
    """Runs a case, and returns the results that it checked."""
    trial = Trial(device, dtype, layout)
    with (
        mock.patch.object(torch.Tensor, "new_empty", _poisoned),
        mock.patch.object(ops, "empty", _poisoned_result),
    ):
        (CASES | LARGE_CASES)[name](trial)
    for buffer, inner in trial.buffers:
        buffer[inner] = math.nan
        assert buffer.isnan().all(), "a kernel wrote outside its tensor"
    assert trial.results
    return trial.results


def _poisoned(like, *size, **options):
    """So that an element which no kernel writes cannot be right by chance."""
    empty = torch._C.TensorBase.new_empty(like, *size, **options)
    return empty.fill_(math.nan) if empty.is_floating_point() else empty


def _poisoned_result(like, *shape, empty=ops.empty):
    return empty(like, *shape).fill_(math.nan)


def exact(tensor):
    return tensor.detach().to("cpu", torch.float64).requires_grad_()


def gradients(result, inputs, grad):
    return torch.autograd.grad(result, inputs, exact(grad), materialize_grads=True)


def matmul(trial, rows, depth, columns):
    a, bias = trial.draw(rows, depth), trial.draw(columns)
    for b in (trial.draw(depth, columns), trial.draw(columns, depth).T):
        # cuBLAS may round the partial sums of a product that it splits.
        roundings = 2 * a.is_cuda
        trial.expect(ops.matmul(a, b, None), exact(a) @ exact(b), roundings)
        trial.expect(ops.matmul(a, b, bias), exact(a) @ exact(b) + exact(bias), roundings)
    addend = trial.draw(rows, columns)
    expected = exact(a) @ exact(b) + exact(addend)
    trial.expect(ops.matmul(a, b, addend), expected, roundings)
    left, right = trial.draw(rows, 5), trial.draw(columns, 5).T
    expected = expected + exact(left) @ exact(right)
    trial.expect(ops.lora_matmul(a, b, addend, left, right), expected, roundings + 1)


def addmm(trial, rows, depth, columns):
    a, b = trial.draw(depth, rows).T, trial.draw(depth, columns)
    products = {False: exact(a) @ exact(b), True: exact(ops.matmul(a, b, None))}
    dtypes, both = dict.fromkeys([trial.dtype, torch.float32]), (False, True)
    for dtype, overwrite, rounded, scale in product(dtypes, both, both, (1.0, -0.375)):
        c = trial.draw(rows, columns, dtype=dtype, writable=True)
        expected = (0 if overwrite else exact(c)) + scale * products[rounded]
        if overwrite:
            c.fill_(math.nan)
        ops.addmm_(c, a, b, scale, overwrite, rounded)
        trial.expect(c, expected, roundings=2 * (a.is_cuda and dtype == trial.dtype))


def products_under_autocast(trial):
    a, b, bias = trial.draw(9, 21), trial.draw(21, 5), trial.draw(5)

    def compute():
        sums = [a.new_ones(9, 5, dtype=torch.float32) for _ in range(2)]
        for c, rounded in zip(sums, (False, True), strict=True):
            ops.addmm_(c, a, b, 0.5, False, rounded)
        return ops.matmul(a, b, None), ops.matmul(a, b, bias), *sums

    other = torch.float16 if trial.dtype == torch.bfloat16 else torch.bfloat16
    with torch.autocast(a.device.type, other):
        results = compute()
    for actual, expected in zip(results, compute(), strict=True):
        trial.expect_equal(actual, expected)


def grouped(trial, edges, rows, depth, columns):
    x, grad = trial.draw(rows, depth), trial.draw(rows, columns)
    weights = trial.draw(len(edges) - 1, columns, depth)
    offsets = trial.place(torch.tensor(edges, dtype=torch.int32))
    inputs = exact(x), exact(weights)
    expected = reference.grouped_linear(*inputs, offsets)
    grad_x, grad_weights = gradients(expected, inputs, grad)
    trial.expect(ops.grouped_matmul(x, weights.mT, offsets), expected)
    trial.expect(ops.grouped_matmul(grad, weights, offsets), grad_x)
    trial.expect(ops.grouped_matmul_transposed(grad, x, offsets), grad_weights)


def grouped_with_bad_offsets(trial, edges, rows=40):
    """The groups before the first bad offset are right, and all the rest is at least finite."""
    a, b, weights = trial.draw(rows, 9), trial.draw(rows, 5), trial.draw(len(edges) - 1, 9, 5)
    offsets = trial.place(torch.tensor(edges, dtype=torch.int32))
    result = ops.grouped_matmul(a, weights, offsets)
    sums = ops.grouped_matmul_transposed(a, b, offsets)
    trial.expect_equal(result.isfinite().all() & sums.isfinite().all(), torch.tensor(True))
    for group, (start, end) in enumerate(pairwise(edges)):
        if edges[0] or not start <= end <= rows:
            break
        trial.expect(sums[group], exact(a[start:end]).T @ exact(b[start:end]))
        trial.expect(result[start:end], exact(a[start:end]) @ exact(weights[group]))


def norm(trial, rows, width, offset=0.0, eps=1e-5, scale=1.0):
    x, residual = (trial.draw(rows, width, scale=scale) for _ in range(2))
    weight, grad, grad_residual = trial.draw(width), *(trial.draw(rows, width) for _ in range(2))
    inputs = exact(x), exact(weight)
    expected = reference.rms_norm(*inputs, eps, offset)
    trial.expect(ops.rms_norm(x, weight, eps, offset), expected)

    result, total = ops.add_rms_norm(x, residual, weight, eps, offset)
    trial.expect_equal(total, x + residual)
    trial.expect(result, reference.rms_norm(exact(total), exact(weight), eps, offset))
    if trial.layout == "dense":  # A backward pass recomputes it in this way.
        assert torch.equal(result, ops.rms_norm(total, weight, eps, offset))

    grad_x, grad_weight = gradients(expected, inputs, grad)
    for added in (None, grad_residual):
        actual = ops.rms_norm_backward(grad, added, x, weight, eps, offset)
        trial.expect(actual[0], grad_x if added is None else grad_x + exact(added), floor=1 / scale)
        trial.expect(actual[1], grad_weight)


def activation(trial, rows, width, scale=2.0):
    # The halves of one tensor, as a fused projection gives them.
    both = trial.draw(rows, 2 * width, scale=scale)
    gate, up, grad = both[:, :width], both[:, width:], trial.draw(rows, width)
    for name in reference.ACTIVATIONS:
        inputs = exact(gate), exact(up)
        expected = reference.gated_activation(*inputs, name)
        trial.expect(ops.gated_activation(gate, up, name), expected)
        actual = ops.gated_activation_backward(grad, gate, up, name)
        for pair in zip(actual, gradients(expected, inputs, grad), strict=True):
            trial.expect(*pair)


def rotary(trial, batch, tokens, heads, features, rotated=None, shared=False, tables=None):
    x, grad = (trial.draw(batch, tokens, heads, features) for _ in range(2))
    # Unlike a model's, their halves differ, which shows if a kernel reads the wrong one.
    shape = 1 if shared else batch, tokens, features if rotated is None else rotated
    cos, sin = (trial.draw(*shape, dtype=tables).expand(batch, -1, -1) for _ in range(2))
    expected = reference.rotary(wide := exact(x), exact(cos), exact(sin))
    trial.expect(ops.rotary(x, cos, sin, False), expected)
    trial.expect(ops.rotary(grad, cos, sin, True), *gradients(expected, wide, grad))


def make_ranges(trial, mask, batch, queries, keys):
    ends = (torch.arange(queries) + 1 + keys - queries).expand(batch, -1)
    starts = torch.zeros_like(ends)
    if mask == "window":
        starts = ends - 11
    elif mask == "packed":
        starts = (ends - 1) // 37 * 37
    elif mask == "padded":  # On both sides, and by another amount in each row.
        margin = (torch.arange(batch)[:, None] + 1) * keys // (2 * batch + 1)
        starts, ends = starts + margin, torch.where(ends > keys - 2, 0, ends)
    elif mask == "none":
        starts = ends
    elif mask == "random":  # Some are reversed, and some reach beyond the keys.
        starts, ends = trial.integers(-keys // 4, keys * 5 // 4, 2, batch, queries)
    elif mask == "extreme":
        choices = torch.tensor([INT32.min, -1, 0, keys - 1, keys, keys + 1, INT32.max])
        starts, ends = choices[trial.integers(0, len(choices), 2, batch, queries)]
    else:
        assert mask == "causal"
        return trial.place(torch.stack([starts, ends], -1)[:1].int()).expand(batch, -1, -1)
    return trial.place(torch.stack([starts, ends], -1).int())


def attention(
    trial, batch, queries, keys, heads, features, width=None, mask="causal", softcap=0.0, gain=1.0
):
    """`heads` is the number for the queries, and that for the keys and values."""
    width, scale = width or features, gain / math.sqrt(features)
    query, grad = (trial.draw(batch, queries, heads[0], size) for size in (features, width))
    key, value = (trial.draw(batch, keys, heads[1], size) for size in (features, width))
    ranges = make_ranges(trial, mask, batch, queries, keys)
    inputs = exact(query), exact(key), exact(value)
    expected = reference.attention(*inputs, ranges.cpu(), scale, softcap)

    places, (starts, ends) = torch.arange(keys), ranges.cpu().split(1, -1)
    visible = (starts <= places) & (places < ends)
    repeated = inputs[1].repeat_interleave(heads[0] // heads[1], 2)
    scores = reference.capped(torch.einsum("bqhd,bkhd->bhqk", inputs[0], repeated) * scale, softcap)
    sums = scores.masked_fill(~visible[:, None], -math.inf).logsumexp(-1)
    # The unused end of a static cache may hold anything.
    unused = (visible.any(1).flip(1).cumsum(1).flip(1) == 0).to(key.device)
    key[unused] = value[unused] = math.nan

    result, logsumexp = ops.attention(query, key, value, ranges, scale, softcap)
    # In 16 bits, the weights and their gradients may be rounded for the matrix units.
    trial.expect(result, expected, roundings=1, floor=gain)
    trial.expect(logsumexp, sums)
    saved = trial.place(result.cpu()), trial.place(logsumexp.cpu())
    actual = ops.attention_backward(grad, *saved, query, key, value, ranges, scale, softcap)
    for pair in zip(actual, gradients(expected, inputs, grad), strict=True):
        trial.expect(*pair, roundings=2, floor=gain**2)


def cross_entropy(trial, rows, classes, scale=1.0, softcap=0.0, spread=3.0, masked=None):
    logits = trial.draw(rows, classes, scale=spread, writable=True)
    targets = trial.integers(0, classes, rows)
    targets[:1], targets[1:2] = classes - 1, 0
    if masked is not None:
        logits[:, : classes - 9] = torch.finfo(trial.dtype).min if masked == "min" else masked
        targets.clamp_(min=classes - 9)
    wide, placed = exact(logits), trial.place(targets)
    expected = reference.log_probabilities(wide, targets, scale, softcap)
    trial.expect(ops.cross_entropy_(logits, placed, scale, softcap, False), expected, floor=1)
    trial.expect_equal(logits.double(), wide.detach())
    trial.expect(ops.cross_entropy_(logits, placed, scale, softcap, True), expected, floor=1)
    trial.expect(logits, *gradients(expected, wide, torch.ones(rows)), floor=scale)


def cross_entropy_with_bad_targets(trial, classes=37):
    targets = torch.tensor([3, -1, classes, -100, 2**32 + 3, INT64.max, INT64.min, classes - 1])
    valid = (targets >= 0) & (targets < classes)
    logits = trial.draw(len(targets), classes, writable=True)
    expected = reference.log_probabilities(wide := exact(logits), targets * valid, 1.0, 0.0)
    actual = ops.cross_entropy_(logits, trial.place(targets), 1.0, 0.0, True)
    trial.expect(actual, expected.where(valid, math.nan))
    trial.expect(logits.cpu()[valid], gradients(expected, wide, valid)[0][valid])


def append(trial, batch, capacity, tokens, heads, features, positions):
    cache = trial.draw(batch, capacity, heads, features, writable=True)
    for position in positions:
        new, expected = trial.draw(batch, tokens, heads, features), cache.clone()
        for token in range(tokens):
            if 0 <= position + token < capacity:
                expected[:, position + token] = new[:, token]
        ops.append_(cache, new, trial.place(torch.tensor([position])))
        trial.expect_equal(cache, expected)


def nan_spreads(trial):
    """A NaN must reach the loss, and a maximum may drop it."""
    x, weight, targets = trial.draw(3, 20, writable=True), trial.draw(20), torch.tensor([0, 1, 2])
    x[1, 7] = math.nan
    wide = exact(x)
    trial.expect(ops.rms_norm(x, weight, 1e-5, 0), reference.rms_norm(wide, exact(weight), 1e-5, 0))
    for name in reference.ACTIVATIONS:
        ones = torch.ones_like(x)
        trial.expect(ops.gated_activation(x, ones, name), reference.gated_activation(wide, 1, name))
    for softcap in (0.0, 5.0):
        actual = ops.cross_entropy_(x, trial.place(targets), 1.0, softcap, False)
        trial.expect(actual, reference.log_probabilities(wide, targets, 1.0, softcap))
        for queries in (1, 3):
            query, key, value = (trial.draw(1, count, 2, 8) for count in (queries, 9, 9))
            key[0, 2, 1, 5] = math.nan
            ranges = make_ranges(trial, "causal", 1, queries, 9)
            inputs = exact(query), exact(key), exact(value), ranges.cpu()
            actual, _ = ops.attention(query, key, value, ranges, 0.3, softcap)
            trial.expect(actual, reference.attention(*inputs, 0.3, softcap), roundings=1)


def case(function, *sizes, **options):
    words = [function.__name__, *map(str, sizes), *(f"{k}={v}" for k, v in options.items())]
    name = "-".join(words).replace(" ", "")
    return name, lambda trial: function(trial, *sizes, **options)


PRODUCTS = [(37, 29, 53), (1, 70, 33), (5, 1, 1), (0, 4, 3), (4, 0, 3), (4, 3, 0)]

# The first case of each operator has several elements along each dimension, for FAR_LAYOUTS.
CASES = dict(
    [
        *(case(function, *sizes) for function in (matmul, addmm) for sizes in PRODUCTS),
        case(products_under_autocast),
        case(grouped, [0, 3, 3, 20, 21], 25, 19, 35),
        case(grouped, [0, 0, 130, 131, 256, 256], 256, 40, 136),
        case(grouped, [0, 1, 2, 2, 3, 3, 3], 140, 131, 1),
        case(grouped, [0, 0, 0], 5, 1, 7),
        case(grouped, [0, 0, 0], 0, 8, 7),
        case(grouped, [0, 2, 5], 5, 0, 7),
        case(grouped_with_bad_offsets, [0, 7, 30, 1000]),
        case(grouped_with_bad_offsets, [0, 7, INT32.max, INT32.min, 9, -1]),
        case(grouped_with_bad_offsets, [0, 30, 2, 35, 1]),
        case(grouped_with_bad_offsets, [-5, 10, 20]),
        case(grouped_with_bad_offsets, [4, 10, 20]),
        case(norm, 37, 77),
        case(norm, 5, 576, offset=1.0, eps=0.0, scale=300.0),
        case(norm, 2, 4099, scale=0.003),
        case(norm, 3, 1),
        case(norm, 0, 8),
        case(norm, 3, 0),
        case(activation, 37, 53),
        case(activation, 2, 1100, scale=40.0),
        case(activation, 1, 1),
        case(activation, 0, 8),
        case(activation, 3, 0),
        case(rotary, 2, 3, 3, 10),
        case(rotary, 2, 2, 2, 64, shared=True, tables=torch.float32),
        case(rotary, 1, 2, 2, 6, tables=torch.bfloat16),
        case(rotary, 1, 2, 19, 81, rotated=34),
        case(rotary, 1, 1, 1, 5, rotated=0),
        case(rotary, 2, 0, 2, 8),
        case(attention, 2, 19, 23, (6, 2), 10, width=7),
        case(attention, 1, 133, 133, (1, 1), 64),
        case(attention, 1, 70, 150, (2, 1), 24, mask="window", softcap=2.0),
        case(attention, 1, 90, 90, (1, 1), 16, mask="packed", gain=8.0),
        case(attention, 2, 75, 75, (1, 1), 8, mask="padded", softcap=50.0),
        case(attention, 1, 30, 80, (3, 1), 5, width=33, mask="random"),
        case(attention, 1, 40, 9, (2, 2), 3, mask="extreme"),
        case(attention, 1, 5, 5, (2, 1), 8, mask="none"),
        case(attention, 1, 35, 35, (1, 1), 96),
        case(attention, 1, 18, 35, (2, 1), 192, width=128),
        case(attention, 1, 17, 17, (1, 1), 256),
        case(attention, 1, 1, 600, (3, 1), 32),
        case(attention, 2, 1, 70, (2, 2), 9, width=20, mask="window", softcap=2.0),
        case(attention, 1, 1, 5, (20, 1), 130),
        case(attention, 4, 1, 6, (1, 1), 4, mask="extreme"),
        case(attention, 1, 1, 1, (1, 1), 1),
        case(attention, 1, 3, 0, (2, 1), 8),
        case(attention, 1, 1, 0, (2, 1), 8),
        case(attention, 1, 0, 3, (2, 1), 8),
        case(attention, 0, 3, 3, (2, 1), 8),
        case(cross_entropy, 5, 37),
        case(cross_entropy, 3, 9001, scale=0.25, softcap=3.0, spread=12.0),
        case(cross_entropy, 3, 4096, spread=100.0),
        case(cross_entropy, 2, 4200, masked=-math.inf),
        case(cross_entropy, 2, 4200, scale=0.7, masked="min"),
        case(cross_entropy, 2, 1),
        case(cross_entropy, 0, 8),
        case(cross_entropy_with_bad_targets),
        case(append, 2, 7, 3, 3, 5, (0, 2, 4)),
        case(append, 1, 4, 3, 2, 8, (-3, -1, 3, 4, 2**32, INT64.max, INT64.min)),
        case(append, 1, 2, 4, 19, 130, (-1,)),
        case(append, 2, 3, 0, 2, 8, (0,)),
        case(append, 2, 0, 1, 2, 8, (0,)),
        case(nan_spreads),
    ]
)

# These cross the blocks of the native kernels, and take too long in Triton's interpreter.
LARGE_CASES = dict(
    [
        *(
            case(function, *sizes)
            for function in (matmul, addmm)
            for sizes in [(131, 2100, 150), (1, 1100, 700), (3, 2050, 67), (270, 33, 530)]
        ),
        case(grouped, [0, 1, 1, 150, 1300, 1303], 1310, 70, 45),
        case(grouped, [0, 2, 40, 41], 41, 1100, 130),
        case(norm, 600, 1100),
        case(norm, 3, 16384),
        case(activation, 130, 1537),
        case(rotary, 2, 67, 9, 128),
        case(attention, 2, 333, 333, (6, 2), 64),
        case(attention, 1, 200, 290, (4, 4), 128, mask="window", softcap=5.0),
        case(attention, 3, 260, 260, (2, 1), 80, mask="padded"),
        case(attention, 1, 600, 600, (2, 1), 32, mask="packed"),
        case(attention, 2, 140, 270, (3, 1), 256, width=72, mask="random"),
        case(attention, 2, 1, 1100, (8, 2), 128),
        case(attention, 2, 3, 700, (4, 1), 64, mask="random"),
        case(cross_entropy, 9, 151_936),
    ]
)

# The first case of each kernel, with each dimension that has a stride of its own.
STRIDES = {"grouped": 2, "rotary": 3, "attention": 3, "append": 3}
FAR_CASES = [
    (next(name for name in CASES if name.startswith(f"{first}-")), layout)
    for first in ("matmul", "addmm", "norm", "activation", "cross_entropy", *STRIDES)
    for layout in FAR_LAYOUTS[: STRIDES.get(first, 1)]
]
