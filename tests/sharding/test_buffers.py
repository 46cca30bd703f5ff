"""Buffers that forward updates."""

import pytest
import torch
from torch import nn

from tests.support import ranks, toys

pytestmark = pytest.mark.usefixtures("placement")
DATA = torch.randn(22, 3, generator=torch.Generator().manual_seed(0)) * 3 + 1


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.register_buffer("codes", torch.zeros(3))
        self.register_buffer("counts", torch.zeros(3, dtype=torch.int64), persistent=False)
        self.register_buffer("large", torch.zeros(600, 600))
        self.register_buffer("table_cached", torch.zeros(1), persistent=False)

    def forward(self, inputs):
        hidden = self.layer(inputs)
        self.codes.data.lerp_(hidden.detach().mean(0), 0.3)
        self.counts = self.counts + hidden.argmax(1).bincount(minlength=3)
        self.large.data[inputs.argmax(), 5] += 1
        self.table_cached = torch.zeros(len(inputs))
        return (hidden - self.codes * self.counts - self.large[0, 5]).square().mean()


def norms():
    first, second = nn.BatchNorm1d(3), nn.BatchNorm1d(4, momentum=None)
    return nn.Sequential(first, first, nn.Linear(3, 4), second, nn.BatchNorm1d(4, momentum=0.9))


def train(model, engine, folder=None, stop=None):
    for micro_batches in engine.batches(DATA, 8, 2, shuffle=False):
        for batch in micro_batches:
            engine.backward(model(batch).tanh().mean())
        if engine.step_count == stop:  # The batch under way is repeated.
            return engine.save(folder)
        engine.step()
    return {name: each.clone() for name, each in model.named_buffers() if "cached" not in name}


@pytest.mark.sweep
@pytest.mark.parametrize("size", [2, 1, 3])
@pytest.mark.parametrize("build", [Codebook, norms])
def test_ranks_agree_and_a_resume_is_bit_identical(tmp_path, build, size):
    def work(rank):
        expected = train(*toys.start(build))
        train(*toys.start(build), tmp_path, stop=2)
        model, engine = toys.start(build)
        engine.load(tmp_path)
        toys.assert_same_tensors(train(model, engine), expected)
        return expected

    first, *others = ranks.run(work, size)
    for other in others:
        toys.assert_same_tensors(other, first)


def test_a_codebook_follows_rank_zero_as_under_ddp():
    def work(rank):
        model, engine = toys.start(Codebook)
        engine.backward(model(DATA[rank::2][: 3 + rank]))
        engine.step()
        assert len(model.table_cached) == 3 + rank
        return model.codes, model.counts

    torch.manual_seed(0)
    (plain := Codebook())(DATA[0::2][:3])
    torch.testing.assert_close(ranks.run(work, 2), [(plain.codes, plain.counts)] * 2)


def test_batch_norms_have_the_statistics_of_one_process_on_any_ranks():
    torch.manual_seed(0)
    optimizer = toys.sgd(plain := norms())
    for batch in DATA.split(8):
        for part in batch.split(2):
            (plain(part).tanh().mean() * len(part) / len(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    alone, *others = (ranks.run(lambda rank: train(*toys.start(norms)), n)[-1] for n in (1, 2, 3))
    torch.testing.assert_close(alone, dict(plain.named_buffers()), atol=1e-4, rtol=1e-4)
    for other in others:
        toys.assert_same_tensors(other, alone)


def test_statistics_that_the_script_resets_start_over():
    def work(rank):
        model, engine = toys.start(lambda: nn.BatchNorm1d(1, momentum=None))
        means = []
        for values in ([7.0, 7, 8, 8], [0.0, 0, 10, 10]):
            model.reset_running_stats()
            for batch in next(engine.batches(torch.tensor(values)[:, None], 4, 2, shuffle=False)):
                engine.backward(model(batch).mean())
            engine.step()
            means.append(model.running_mean.item())
        return means

    assert ranks.run(work, 3) == [[7.5, 5]] * 3


def test_update_bn_on_every_rank_counts_once():
    def work(rank):
        model, engine = toys.start(lambda: nn.BatchNorm1d(3))
        torch.optim.swa_utils.update_bn(DATA.split(4), model)
        for batch in next(engine.batches(DATA, 4, 2, shuffle=False)):
            engine.backward(model(batch).mean())
        engine.step()
        return dict(model.named_buffers())

    torch.optim.swa_utils.update_bn(DATA.split(4), plain := nn.BatchNorm1d(3))
    list(map(plain, DATA[:4].split(2)))
    torch.testing.assert_close(ranks.run(work, 3), [dict(plain.named_buffers())] * 3)
