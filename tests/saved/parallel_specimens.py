"""The models in `deepspeed-parallel/`, in plain PyTorch and under DeepSpeed's names."""

import torch
from torch import nn

WIDTH, WORDS, EXPERTS, BATCH = 5, 7, 4, 24


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, hidden):
        return (super().forward(hidden) + self.shift.to(hidden.dtype)).tanh()


class Embedding(nn.Embedding):
    def __init__(self):
        super().__init__(WORDS, WIDTH)


class Square(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)


class Frozen(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.requires_grad_(False)


def unembed(module, hidden):
    return hidden @ module.weight.T


def loss_of(logits, tokens):
    return nn.functional.cross_entropy(logits.float(), tokens)


# Each layer's class, the key of its tie, and its `forward_fn`. One layer is just a function.
LAYERS = [
    (Embedding, "embed", None),
    (Shifted, None, None),
    (Square, "mix", None),
    (Square, None, None),
    (None, None, torch.tanh),
    (Frozen, None, None),
    (Square, "mix", None),
    (Shifted, None, None),
    (Square, None, None),
    (Embedding, "embed", unembed),
]


class Stack(nn.Module):
    """A `PipelineModule` of `LAYERS`, with one stage."""

    def __init__(self):
        super().__init__()
        self.tied_modules = nn.ModuleDict({key: make() for make, key, _ in LAYERS if key})
        for number, (make, key, _) in enumerate(LAYERS):
            if make and not key:
                self.add_module(str(number), make())

    def forward(self, tokens):
        hidden = tokens
        for number, (make, key, function) in enumerate(LAYERS):
            module = make and (self.tied_modules[key] if key else getattr(self, str(number)))
            hidden = function(*filter(None, [module]), hidden) if function else module(hidden)
        return loss_of(hidden, tokens)


class Mixture(nn.Module):
    """An `MoE` with top-1 gating that drops no token, and holds all its experts."""

    def __init__(self):
        super().__init__()
        self.deepspeed_moe = moe = nn.Module()
        moe.gate, moe.experts = nn.Module(), nn.Module()
        moe.gate.wg = nn.Linear(WIDTH, EXPERTS, bias=False)
        moe.experts.deepspeed_experts = nn.ModuleList(Shifted() for _ in range(EXPERTS))

    def forward(self, hidden):
        moe = self.deepspeed_moe
        gates = (hidden.float() @ moe.gate.wg.weight.float().T).softmax(1)
        gates = (gates * nn.functional.one_hot(gates.argmax(1), EXPERTS)).to(hidden.dtype)
        outputs = torch.stack([expert(hidden) for expert in moe.experts.deepspeed_experts], 1)
        return ((gates[..., None] * outputs).sum(1),)


class Sparse(nn.Module):
    def __init__(self, mixtures=(Mixture, Mixture)):
        super().__init__()
        self.embedding, self.frozen = Embedding(), Frozen()
        self.mixtures = nn.ModuleList(make() for make in mixtures)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        hidden = self.frozen(self.embedding(tokens))
        for mixture in self.mixtures:
            hidden = hidden + mixture(hidden)[0]
        return loss_of(self.head(hidden), tokens)


class Dense(Sparse):
    def __init__(self):
        super().__init__(())
        self.head.weight = self.embedding.weight
        self.register_buffer("unused", torch.randn(2))


class Residual(nn.Module):
    def __init__(self, mixture):
        super().__init__()
        self.moe = mixture

    def forward(self, hidden):
        return hidden + self.moe(hidden)[0]


class SparseStack(nn.Sequential):
    """A `PipelineModule` with `MoE` layers."""

    def __init__(self, mixtures=(Mixture, Mixture)):
        blocks = (Residual(make()) for make in mixtures)
        super().__init__(Embedding(), Shifted(), *blocks, Shifted(), nn.Linear(WIDTH, WORDS))

    def forward(self, tokens):
        return loss_of(super().forward(tokens), tokens)


class Wide(nn.Module):
    """Two tensor-parallel ranks each had half the rows of `wide`."""

    def __init__(self):
        super().__init__()
        self.embedding, self.wide = Embedding(), nn.Linear(WIDTH, 6, bias=False)
        self.head = nn.Linear(6, WORDS)

    def forward(self, tokens):
        return loss_of(self.head(self.wide(self.embedding(tokens)).tanh()), tokens)


def make_groups(model):
    """The first group has the frozen matrix too, which ZeRO leaves out and stage 0 does not."""
    parameters = list(model.parameters())
    vectors = [p for p in parameters if p.ndim == 1 and p.requires_grad]
    return [
        {"name": "matrices", "params": [p for p in parameters if p.ndim > 1], "weight_decay": 0.1},
        {"name": "vectors", "params": vectors, "weight_decay": 0.0, "lr": 0.02},
    ]


def make_training(groups):
    optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-4)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def batch_of(step, rank, ranks):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(WORDS, (BATCH,), generator=generator).chunk(ranks)[rank]
