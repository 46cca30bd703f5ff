"""A packed pass gives what each sequence gives alone."""

import random

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from shoal.recipes.datasets.encoder import token_ids
from shoal.recipes.objectives import per_token
from tests.support import architectures, fused, recipes


def random_sequences(seed):
    generator = random.Random(seed)
    sequences = []
    for length in [2, 60, *(generator.randint(3, 40) for _ in range(generator.randint(1, 8)))]:
        tokens = np.array([generator.randrange(2, 200) for _ in range(length)], np.int32)
        is_trained = [generator.random() < 0.6 for _ in range(length - 1)]
        sequences.append(np.where([*is_trained, True], tokens, ~tokens))
    return sequences


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "can_pack"),
    [
        ("llama", True),
        ("gpt2", True),
        ("gemma2", True),
        ("mixtral", True),
        ("mamba", False),
        ("lfm2_moe", False),
        ("bloom", False),
        ("roberta", False),
        ("xlm", False),
    ],
)
@pytest.mark.parametrize("packs", [True, False])
def test_the_loss_the_gradient_and_the_logits(kind, can_pack, packs):
    limits = {"gemma2": {"sliding_window": 8}, "llama": {"max_position_embeddings": 64}}
    plain, model = (architectures.build(kind, **limits.get(kind, {})).eval() for _ in range(2))
    fused.fuse(model)
    packer = recipes.packer(model, packs)
    assert packer.packs == (packs and can_pack)
    sequences, rows = random_sequences(len(kind)), []
    for sequence in sequences:
        logits = plain(torch.from_numpy(token_ids(sequence)).long()[None]).logits[0, :-1]
        rows.append(logits[sequence[1:] >= 0])
    targets = torch.from_numpy(np.concatenate([each[1:][each[1:] >= 0] for each in sequences]))
    (expected := cross_entropy(torch.cat(rows), targets.long())).backward()
    wanted = [p.grad for p in plain.parameters()]

    torch.testing.assert_close(packer.logits(sequences), torch.cat(rows), rtol=1e-4, atol=1e-4)
    by_token = per_token.log_probabilities(packer.logits(sequences), sequences)
    for loss in (packer.mean_loss(sequences), -by_token.mean()):
        model.zero_grad()
        loss.backward()
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(
            [p.grad for p in model.parameters()], wanted, rtol=1e-3, atol=1e-5
        )


def test_rows_are_mapped_in_chunks_with_their_own_gradients(monkeypatch):
    monkeypatch.setitem(per_token._CHUNK_ELEMENTS, True, 20)
    logits, others, factors = (
        torch.randn(9, 5, requires_grad=True),
        torch.randn(9, 5),
        torch.randn(9),
    )

    def function(x, y):
        return (x.softmax(1) * y).sum(1)

    values = per_token.map_rows(function, logits, others), function(logits, others)
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(x @ factors, logits) for x in values))
