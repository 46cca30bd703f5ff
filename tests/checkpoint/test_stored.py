"""Tensors and plain values come back as they were, however they were cut and whatever they are."""

import itertools
import json
import math
import random
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import deserialize
from safetensors.torch import load_file, save

from shoal.checkpoint.format.model_folder import write_file
from shoal.checkpoint.format.stored import Piece, StoredTensor
from shoal.checkpoint.format.tensor_files import CODES
from shoal.checkpoint.format.values import MAX_DEPTH, decode, encode
from shoal.sharding.layout.slices import Box


class InMemory:
    def __init__(self, values):
        self.values, self.verified = values, set()

    def verify(self, span):
        self.verified |= set(self.values[span.start : span.stop].tolist())

    def read(self, start, out):
        out.copy_(self.values[start : start + len(out)])


def cut(size, generator):
    edges = {0, size, *(generator.randrange(size) for _ in range(generator.randrange(3)))}
    return [range(*pair) for pair in itertools.pairwise(sorted(edges))]


def pieces_of(whole, generator):
    for edges in itertools.product(*(cut(size, generator) for size in whole.shape)):
        box = Box(tuple(edge.start for edge in edges), tuple(map(len, edges)))
        values = whole[tuple(slice(edge.start, edge.stop) for edge in edges)].flatten()
        for run in cut(len(values), generator):
            yield Piece(box, run, InMemory(values), run.start)


@pytest.mark.parametrize("seed", range(4))
def test_any_span_of_a_tensor_cut_into_any_boxes_and_runs(seed):
    generator = random.Random(seed)
    for _ in range(100):
        shape = tuple(generator.randint(1, 6) for _ in range(generator.randrange(5)))
        whole = torch.arange(math.prod(shape)).view(shape)
        pieces = list(pieces_of(whole, generator))
        stored, span = (
            StoredTensor(whole.dtype, shape, pieces),
            generator.choice(cut(whole.numel(), generator)),
        )
        out = torch.empty(len(span) + 2, dtype=generator.choice([torch.int64, torch.float32]))[2:]
        stored.read_into(span, out)
        stored.verify(span)
        assert out.tolist() == list(span) and stored.read().equal(whole)
        assert set().union(*(piece.storage.verified for piece in pieces)) == set(span)
        for wrong in (pieces[1:], [*pieces, pieces[0]]):
            with pytest.raises(ValueError, match="pieces"):
                StoredTensor(whole.dtype, shape, wrong)


def test_boxes_that_add_up_but_overlap_are_refused():
    pieces = [Piece(Box(corner, (2, 2)), range(4), None) for corner in [(0, 0), (0, 1)]]
    with pytest.raises(ValueError, match="overlap"):
        StoredTensor(torch.int64, (2, 4), pieces)


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 0, -(2**100), -0.0, 0.1, 5e-324, math.inf, -math.inf, math.nan],
        ["", '\0\n"ü😀\ud800', b"\xff", Path("a/b")],
        {"$tensor": "x", "$": {"$dict": []}},
        {1: "a", "1": "b", (1, (2,)): {3}, None: frozenset([4])},
        (Counter({2: 1}), OrderedDict(b=1, a=2), torch.Size([2, 3]), (), [], {}),
        [torch.bfloat16, torch.device("cuda", 1)],
        [np.float64(0.5), np.float32(0.1), np.int8(3), np.bool_(True), np.array(["a"])],
        [np.arange(6).reshape(2, 3).T, np.empty((0, 2)), np.array(2.5), np.array(["a", "bc"])],
    ],
)
def test_plain_values(value):
    text = json.dumps(encode(value, "extra", None), allow_nan=False)
    assert repr(decode(json.loads(text), {})) == repr(value)


def test_kinds_of_text_become_plain_text():
    texts = [np.str_(""), np.bytes_(b""), torch.__version__]
    assert decode(json.loads(json.dumps(encode(texts, "extra", None))), {}) == texts


def test_the_deepest_value_that_saves_also_loads():
    value = 0
    for _ in range(MAX_DEPTH):
        value = {1: value}  # Its JSON nests deepest.
    assert decode(json.loads(json.dumps(encode(value, "extra", None))), {}) == value


def test_a_state_dict_is_written_as_plain_safetensors(tmp_path):
    state = {
        "transposed": torch.randn(3, 5).bfloat16().T,
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 4),
        "mask": torch.rand(9) > 0.5,
    }
    write_file(tmp_path / "model.safetensors", state | {"tied": state["transposed"]})
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), state, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", CODES, ids=str)
def test_every_dtype_is_written_as_the_safetensors_library_writes_it(tmp_path, dtype):
    values = torch.randint(2, (3, 16), dtype=torch.uint8).view(dtype)
    write_file(path := tmp_path / "model.safetensors", {"x": values})
    assert deserialize(path.read_bytes()) == deserialize(save({"x": values}))
