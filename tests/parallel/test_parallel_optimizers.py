"""Optimizers that need whole matrices, on a model whose matrices are sliced."""

import warnings

import pytest
import torch

import shoal
from tests.support import families, ranks

OPTIMIZERS = {
    "lamb": lambda model: shoal.optim.Lamb(model.parameters(), 0.01, eps=1e-4),
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters(), eps=(1e-4, 1e-3)),
    "muon": lambda model: shoal.optim.MuonWithAdam(model.named_parameters(), 0.002, eps=1e-4),
}


def train(model, optimizer, steps):
    for step in steps:
        batch = torch.utils.data.default_collate(families.DATA[4 * step :][:4])
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.sweep(ci_stride=2)
@pytest.mark.parametrize(
    ("family", "size", "degrees"),
    [
        ("llama", 2, (2, 1, 1)),
        ("mixtral", 2, (1, 1, 2)),
        pytest.param("mixtral", 4, (2, 1, 2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_they_match_one_process_and_resume_unsliced(family, size, degrees, placement, tmp_path):
    def work(rank):
        warnings.filterwarnings("ignore", "All ranks have had the same losses|Since the checkpoint")
        for name, make in OPTIMIZERS.items():
            train(plain := families.build(family), theirs := make(plain), range(2))
            ours = make(model := families.build(family))
            engine = shoal.Engine(model, ours, shoal.Config(**families.degrees(*degrees)))
            train(model, ours, range(2))
            families.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
            engine.save(tmp_path / name)
            engine.close()
            engine = shoal.Engine(model := families.build(family), ours := make(model))
            engine.load(tmp_path / name)
            train(model, ours, [2])
            train(plain, theirs, [2])
            families.assert_close(engine.state_dict(), plain.state_dict())
            engine.close()

    ranks.run(work, size, 120)
