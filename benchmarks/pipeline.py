"""Times a training step on a pipeline of two stages, beside a perfect split and the peers.

Run it with `shoal run -n 2`. docs/benchmarks.md has the method and the figures.
"""

import argparse
import statistics
import time
from collections import defaultdict
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.nn.functional import cross_entropy
from transformers import LlamaConfig, LlamaForCausalLM

import shoal
from shoal.parallel.pipeline.stages import plan_stages

MICRO_BATCHES, RATE = 8, 1e-4
PERFECT, PLAIN = "a perfect split", "a perfect split, torch's kernels"


def build(options):
    """SmolLM2-135M's blocks. The peers cannot tie the head, nor take lengths that change."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": options.blocks}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    return LlamaForCausalLM(LlamaConfig(vocab_size=options.vocabulary, **sizes, **heads))


def adamw(module):
    return torch.optim.AdamW(module.parameters(), RATE, fused=True)


def with_shoal(options, tokens, **settings):
    model = build(options)
    engine = shoal.Engine(model, adamw(model), shoal.Config(**settings))
    is_split = "pipeline_parallel" in settings

    def step():
        started = time.perf_counter()
        ours = tokens.split(1) if is_split or engine.rank == 0 else []
        engine.forward_backward(ours, lambda x: model(x, labels=x, use_cache=False).loss)
        engine.barrier()
        # Unsplit, one rank has made all passes while the other core was idle, and both update.
        spared = 0 if is_split else (time.perf_counter() - started) / 2
        return engine.step().loss, spared

    return step


class Block(nn.Module):
    def __init__(self, block, positions):
        super().__init__()
        self.block, self.positions = block, positions

    def forward(self, x):
        return self.block(x, position_embeddings=self.positions)


def as_layers(options, stages):
    """The model rewritten as a list of layers, and where Shoal would cut it."""
    model = build(options)
    positions = model.model.rotary_emb(torch.zeros(1), torch.arange(options.length)[None])
    blocks = [Block(block, positions) for block in model.model.layers]
    schedule = "1f1b" if stages == 2 else "interleaved"
    plan = plan_stages(model, shoal.Config(pipeline_parallel=2, pipeline_schedule=schedule))
    starts = [1 + list(plan.blocks.values()).index(stage) for stage in range(1, stages)]
    layers = [model.model.embed_tokens, *blocks, model.model.norm, model.lm_head]
    return layers, [0, *starts, len(layers)]


def next_token_loss(logits, tokens):
    return cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def with_torch(options, tokens, kind, count):
    layers, edges = as_layers(options, count)
    ours = range(dist.get_rank(), count, 2)
    parts = nn.ModuleList(nn.Sequential(*layers[edges[at] : edges[at + 1]]) for at in ours)
    cpu = torch.device("cpu")
    stages = [
        pipelining.PipelineStage(p, at, count, cpu) for p, at in zip(parts, ours, strict=True)
    ]
    schedule = kind(stages if count > 2 else stages[0], MICRO_BATCHES, next_token_loss)
    optimizer = adamw(parts)

    def step():
        losses = []
        if dist.get_rank() == 0:
            schedule.step(tokens)
        else:
            schedule.step(target=tokens, losses=losses, return_outputs=False)
        optimizer.step(), optimizer.zero_grad()
        return sum(each.item() for each in losses) / MICRO_BATCHES, 0

    return step


def with_deepspeed(options, tokens):
    import deepspeed

    deepspeed.init_distributed("gloo")
    layers, edges = as_layers(options, 2)
    deepspeed.runtime.utils.partition_uniform = lambda **_: edges
    module = deepspeed.PipelineModule(
        layers, 2, loss_fn=next_token_loss, partition_method="uniform"
    )
    config = {"train_batch_size": MICRO_BATCHES, "train_micro_batch_size_per_gpu": 1}
    config |= {"steps_per_print": 10**9, "gradient_clipping": 0.0}
    engine, *_ = deepspeed.initialize(model=module, optimizer=adamw(module), config=config)
    return lambda: (engine.train_batch((x, x) for x in tokens.split(1)).item(), 0)


def staged(schedule, **settings):
    return partial(with_shoal, pipeline_parallel=2, pipeline_schedule=schedule, **settings)


CONTESTANTS = {
    PERFECT: with_shoal,
    "Shoal, zero-bubble": staged("zero_bubble"),
    "Shoal, interleaved": staged("interleaved"),
    "Shoal, 1F1B": staged("1f1b"),
    PLAIN: partial(with_shoal, kernels="torch"),
    "Shoal, 1F1B, torch's kernels": staged("1f1b", kernels="torch"),
    "torch, 1F1B": partial(with_torch, kind=pipelining.Schedule1F1B, count=2),
    "torch, interleaved": partial(with_torch, kind=pipelining.ScheduleInterleaved1F1B, count=4),
    "torch, zero-bubble": partial(
        with_torch, kind=pipelining.ScheduleInterleavedZeroBubble, count=4
    ),
    "DeepSpeed": with_deepspeed,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=14)
    parser.add_argument("--vocabulary", type=int, default=12288)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="a part of the contestants' names")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(options.vocabulary, (MICRO_BATCHES, options.length), generator=generator)
    names = [name for name in CONTESTANTS if options.only in name or name == PERFECT]
    steps = {name: CONTESTANTS[name](options, tokens) for name in names}
    times, losses = defaultdict(list), {}
    for number in range(options.rounds + 2):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            dist.barrier()
            started = time.perf_counter()
            losses[name], spared = steps[name]()
            dist.barrier()
            times[name].append(time.perf_counter() - started - spared)
    if dist.get_rank() == 1:
        medians = {name: statistics.median(each[2:]) for name, each in times.items()}
        print("| | step, s | range | ÷ perfect | last loss |\n" + "|---" * 5 + "|")
        for name in names:
            spread = f"{min(times[name][2:]):.2f} to {max(times[name][2:]):.2f}"
            ratio = medians[name] / medians[PERFECT]
            print(f"| {name} | {medians[name]:.2f} | {spread} | {ratio:.2f} | {losses[name]:.4f} |")


if __name__ == "__main__":
    main()
