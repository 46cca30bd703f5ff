"""Models and training loops that are hard on an engine."""

from functools import partial

import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from tests.support.toys import Net, Training


def two_calls(model, batch):
    yield model(batch), 3.0
    yield model(batch.flip(1)), 0.7


def reuse_under_checkpoint(blocks, hidden, tokens, reentrant=True):
    for block in [blocks[0], blocks[1], blocks[0], blocks[2], blocks[0]]:
        hidden = checkpoint(block, hidden, use_reentrant=reentrant)
    return blocks[1](hidden)


def choose_experts(blocks, hidden, tokens):
    return blocks[tokens[0, 0] % 2](hidden)  # No micro-batch takes the third.


def skip_or_repeat(blocks, hidden, tokens):
    for block, times in zip(blocks, tokens[0, :3] % 3, strict=True):
        for _ in range(times):
            hidden = block(hidden)
    return hidden


def sometimes_no_call(model, batch):
    return (
        [(model(batch), 1.0)] * int(batch[0, 1] % 3 > 0)
        if len(batch) > 1
        else [(model(batch), 1.0)]
    )


CASES = {
    "plain": {},
    "more ranks than micro-batches": {"batch_size": 4},
    "many micro-batches": {"batch_size": 15, "micro_batch_size": 1},
    "two calls per micro-batch": {"losses": two_calls},
    "micro-batches with no call": {"losses": sometimes_no_call},
    "reentrant checkpoints": {"route": reuse_under_checkpoint},
    "reentrant checkpoints and two calls": {"route": reuse_under_checkpoint, "losses": two_calls},
    "other checkpoints": {"route": partial(reuse_under_checkpoint, reentrant=False)},
    "experts": {"route": choose_experts},
    "skipped blocks": {"route": skip_or_repeat},
}


def case(name, dropout, **options):
    options |= CASES[name]
    return Training(model=partial(Net, dropout, options.pop("route", None)), **options)


class Oddities(nn.Module):
    def __init__(self):
        super().__init__()
        self.empty_first = nn.Parameter(torch.randn(0, 8))
        self.scalar = nn.Parameter(torch.randn(()))
        self.net = Net(tied=False)
        self.empty_middle = nn.Parameter(torch.randn(0))
        self.unused = nn.Parameter(torch.randn(1025))
        self.single = nn.Parameter(torch.randn(1))
        self.transposed = nn.Parameter(torch.randn(40, 30).t())
        self.wide = nn.Parameter(torch.randn(1030, dtype=torch.float64))
        self.counts = nn.Parameter(torch.randint(9, (5,)), requires_grad=False)
        self.empty_last = nn.Parameter(torch.randn(3, 0))
        self.net.blocks[1].requires_grad_(False)

    def forward(self, tokens):
        nothing = self.empty_first.sum() + self.empty_middle.sum() + self.empty_last.sum()
        extra = self.transposed.sum() / 1e3 + self.wide.sin().mean().float() + self.single[0]
        return self.net(tokens) * self.scalar.sigmoid() + nothing + extra * self.counts[0] / 9


def freeze_and_thaw(model, step):
    model.blocks[0].requires_grad_(step in (1, 3))
    model.blocks[2].requires_grad_(step != 2)


def partly_frozen():
    model = Net()
    model.blocks[0].requires_grad_(False)
    return model


OPTIMIZERS = [
    partial(optim.SGD, lr=0.1),
    partial(optim.SGD, lr=0.1, momentum=0.8, nesterov=True, weight_decay=0.1),
    partial(optim.SGD, lr=0.01, momentum=0.8, dampening=0.3, maximize=True),
    partial(optim.Adam, lr=0.01, eps=1e-4, weight_decay=0.1),
    partial(optim.Adam, lr=0.01, eps=1e-4, weight_decay=0.1, decoupled_weight_decay=True),
    partial(optim.Adam, lr=0.01, eps=1e-4, betas=(0.3, 0.5), amsgrad=True, maximize=True),
    partial(optim.AdamW, lr=torch.tensor(0.01), eps=1e-4, fused=True),
    partial(optim.Adadelta),
    partial(optim.Adafactor),
    partial(optim.Adagrad, initial_accumulator_value=0.1),
    partial(optim.Adamax, eps=1e-4),
    partial(optim.ASGD),
    partial(optim.NAdam, eps=1e-4),
    partial(optim.RAdam),
    partial(optim.RMSprop, lr=1e-3, eps=1e-4, momentum=0.5, centered=True),
]
