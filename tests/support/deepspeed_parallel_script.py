"""A DeepSpeed user's scripts for `PipelineModule` and `MoE`, on four ranks and either package."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.deepspeed_script import SGD, STEPS, adam, schedule, stage

RANKS, WIDTH, WORDS = 4, 4, 7
UNCLIPPED = SGD | {"gradient_clipping": 0}
CLIPPED = SGD | {"gradient_clipping": 0.2}
ADAM = {"optimizer": adam(eps=1e-4, torch_adam=True), "gradient_clipping": 0}
RECOMPUTED = {  # DeepSpeed's own function needs a GPU.
    "activation_checkpoint_interval": 2,
    "activation_checkpoint_func": partial(checkpoint, use_reentrant=False),
}

# The arguments of the class, and the config.
PIPELINES = {
    "two stages": ({"num_stages": 2}, UNCLIPPED),
    "four stages": ({"num_stages": 4}, ADAM | schedule("WarmupLR", warmup_num_steps=7)),
    "one stage": ({"num_stages": 1}, CLIPPED),
    "clipped stages": ({"num_stages": 2, "partition_method": "uniform"}, CLIPPED | stage(1)),
    "stages by type": ({"num_stages": 4, "partition_method": "type:block|table"}, UNCLIPPED),
    "seeded layers": (
        {"num_stages": 2, "seed_layers": True, "base_seed": 5, "partition_method": "uniform"},
        ADAM | stage(1),
    ),
    "recomputed layers": ({"num_stages": 2, **RECOMPUTED}, UNCLIPPED),
    "stages with experts": ({"num_stages": 2, "ep_size": 2}, UNCLIPPED),
}
MIXTURES = {
    "top-1": ({"ep_size": 2}, UNCLIPPED),
    "top-1 on every rank": ({"ep_size": 1, "use_rts": False, "capacity_factor": 0.7}, CLIPPED),
    "top-1 with noise": ({"ep_size": 4, "noisy_gate_policy": "RSample"}, ADAM | stage(1)),
    "top-1 with padding": ({"ep_size": 2, "drop_tokens": False, "masks": True}, UNCLIPPED),
    "top-2": ({"ep_size": 2, "k": 2, "noisy_gate_policy": "Jitter"}, UNCLIPPED | stage(2)),
    "top-2, residual": (
        {"ep_size": 4, "k": 2, "use_residual": True, "top2_2nd_expert_sampling": False},
        ADAM,
    ),
    "top-3": ({"ep_size": 2, "k": 3, "capacity_factor": 0.6}, UNCLIPPED | stage(1)),
    "top-3 with room": ({"ep_size": 1, "k": 3, "drop_tokens": False}, CLIPPED | stage(2)),
}
CASES = [*PIPELINES, *MIXTURES]


class Table(nn.Embedding):
    def forward(self, inputs):
        tokens, mask = inputs
        return super().forward(tokens), mask


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.linear, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout)
        self.register_buffer("shift", 0.1 * torch.randn(WIDTH))
        self.scale = torch.linspace(0.5, 1, WIDTH)

    def forward(self, inputs):
        hidden, mask = inputs
        update = self.dropout(self.linear(hidden + self.shift).tanh()) * self.scale
        return hidden + update * mask[..., None], mask


class SparseBlock(nn.Module):
    def __init__(self, deepspeed, **options):
        super().__init__()
        expert = nn.Sequential(nn.Linear(WIDTH, 3), nn.Tanh(), nn.Linear(3, WIDTH))
        self.moe = deepspeed.moe.layer.MoE(WIDTH, expert, 4, **options)

    def forward(self, inputs):
        hidden, mask = inputs
        return hidden + self.moe(hidden)[0], mask


def unembed(table, inputs):
    return inputs[0] @ table.weight.T


def cross_entropy(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def make_texts():
    tokens = torch.randint(WORDS, (96, 5), generator=torch.Generator().manual_seed(0))
    return [((row, (row > 0).long()), row.roll(1)) for row in tokens]


def train_pipeline(deepspeed, options, config):
    pipe, options = deepspeed.pipe, dict(options)
    # By stage, as DeepSpeed gives replicas the same weights and leaves them their own buffers.
    torch.manual_seed(dist.get_rank() * options["num_stages"] // RANKS)
    experts = options.pop("ep_size", 0)
    middle = (SparseBlock, deepspeed) if experts else (Block,)
    layers = [
        pipe.TiedLayerSpec("words", Table, WORDS, WIDTH),
        pipe.LayerSpec(Block, dropout=0.2),
        lambda inputs: (inputs[0].tanh(), inputs[1]),
        pipe.LayerSpec(*middle, **{"ep_size": experts} if experts else {}),
        Block(),
        pipe.LayerSpec(Block, 0.1),
        pipe.LayerSpec(*middle, **{"ep_size": experts} if experts else {}),
        pipe.TiedLayerSpec("words", Table, WORDS, WIDTH, forward_fn=unembed),
    ]
    model = pipe.PipelineModule(layers, loss_fn=cross_entropy, **options)
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3} | config
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=list(model.parameters()), config=config
    )
    grid = engine.grid
    torch.rand(grid.get_data_parallel_rank())  # So that replicas drop out other elements.
    ours = make_texts()[grid.get_data_parallel_rank() :: grid.get_data_parallel_world_size()]
    batches = None
    if engine.is_first_stage() or engine.is_last_stage():
        batches = deepspeed.utils.RepeatingLoader(
            list(torch.utils.data.DataLoader(ours, batch_size=2))
        )
    values = engine.eval_batch(batches, compute_loss=False, reduce_output=None) or []
    values = values[:1] + [engine.train_batch(batches) for _ in range(STEPS)]
    values += engine.eval_batch(batches, return_logits=True)
    values.append(engine.eval_batch(batches, bcast_loss=False, num_micro_batches=2))
    return engine, values, [*model.parts, engine.global_steps, engine.global_samples]


class Sparse(nn.Module):
    def __init__(self, deepspeed, masks=False, **options):
        super().__init__()
        options = {"min_capacity": 2, "eval_capacity_factor": 1.5} | options
        self.table, self.masks = Table(WORDS, WIDTH), masks
        self.places = nn.Parameter(torch.randn(5, WIDTH))
        self.blocks = nn.ModuleList(SparseBlock(deepspeed, **options) for _ in range(2))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, inputs, labels):
        (hidden, mask), balance, demand = self.table(inputs), 0, []
        hidden = hidden + self.places + 0.1 * torch.randn_like(hidden)  # So no scores are equal.
        for block in self.blocks:
            output, loss, counts = block.moe(hidden, mask.flatten() if self.masks else None)
            hidden, balance, demand = hidden + output, balance + loss, demand + counts.tolist()
        return cross_entropy(self.head(hidden), labels) + 0.1 * balance, demand


def train_mixture(deepspeed, options, config):
    torch.manual_seed(dist.get_rank())
    model = Sparse(deepspeed, **options)
    model.apply(lambda each: each.reset_parameters() if isinstance(each, nn.Linear) else None)
    split = deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer
    groups = split({"params": list(model.parameters()), "name": "all"})
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2} | config
    engine, *_ = deepspeed.initialize(model=model.to("cpu"), model_parameters=groups, config=config)
    loader = torch.utils.data.DataLoader(make_texts()[dist.get_rank() :: RANKS], batch_size=4)
    batches, values = deepspeed.utils.RepeatingLoader(list(loader)), []
    while engine.global_steps < STEPS:
        loss, demand = engine(*next(batches))
        engine.backward(loss)
        values += [loss] * engine.is_gradient_accumulation_boundary()
        engine.step()
    engine.eval()
    with torch.no_grad():
        loss, later = engine(*next(batches))
    return engine, [*values, loss], [*demand, *later, len(engine.get_lr())]


def train(deepspeed, case):
    """This rank's losses and outputs, what it counted, and the last weights that it holds."""
    deepspeed.init_distributed("gloo")
    run = train_pipeline if case in PIPELINES else train_mixture
    engine, values, counts = run(deepspeed, *(PIPELINES | MIXTURES)[case])
    weights = [parameter.detach() for parameter in engine.module.parameters()]
    result = {"values": values, "weights": weights}
    result = {
        name: [round(x, 7) for each in tensors if each is not None for x in each.flatten().tolist()]
        for name, tensors in result.items()
    }
    engine.destroy()
    return result | {"counts": [*map(int, counts), *(int(each is None) for each in values)]}


def compare(ours, theirs):
    """Takes the results of each rank. Returns the largest difference of a weight."""
    for our, their in zip(ours, theirs, strict=True):
        assert our["counts"] == their["counts"], (our["counts"], their["counts"])
        for name in ("weights", "values"):
            torch.testing.assert_close(our[name], their[name], rtol=0, atol=1e-5)
    pairs = (
        zip(a["weights"], b["weights"], strict=True) for a, b in zip(ours, theirs, strict=True)
    )
    return max(abs(a - b) for each in pairs for a, b in each)
