"""The model of the committed checkpoints. They hold its names and shapes, so it cannot change."""

import torch
from torch import nn


class Specimen(nn.Module):
    """It has tied, frozen and scalar weights, buffers, and sizes that no rank count divides."""

    def __init__(self, width=5):
        super().__init__()
        self.embedding = nn.Embedding(7, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.head = nn.Linear(width, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("turned", torch.randn(3, 2).t())

    def forward(self, tokens):
        self.calls += 1
        hidden = self.frozen(self.embedding(tokens))
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return nn.functional.cross_entropy(self.head(hidden * self.gain).float(), tokens)


def make_optimizer(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0, "lr": 0.02},
    ]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-4)


def add_what_format_2_saves(model, optimizer):
    """A buffer that is not persistent, and a tensor outside the model, which it returns."""
    model.register_buffer("passes", torch.zeros(()), persistent=False)
    temperature = torch.tensor(0.7, requires_grad=True)
    optimizer.param_groups[1]["params"].append(temperature)
    return temperature


def make_scheduler(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], gamma=0.5)


def inputs(seed):
    return torch.randint(7, (4,), generator=torch.Generator().manual_seed(seed))
