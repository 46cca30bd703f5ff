"""One rank of one contestant in train.py. Each `make_*` returns a function that takes one step."""

import json
import os
import sys
import tempfile
import time
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from matrix_libraries import LIBRARIES
from torch import nn
from works import LORA_RANK, WORKS, shape_of

import shoal
import shoal.comm
from shoal import _native
from shoal._utils.tensors import digest

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
TASK = json.loads(sys.argv[1])
WORK = WORKS[TASK["work"]]
RATE = 1e-5


class Decoder(nn.Module):
    """A model of any size, with random weights, that needs neither a network nor transformers."""

    _no_split_modules = ("TransformerEncoderLayer",)

    def __init__(self, blocks, width):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, **options)
            for _ in range(blocks)
        )

    def forward(self, input_ids, **_):
        hidden = self.embedding(input_ids[:, :-1])
        mask = nn.Transformer.generate_square_subsequent_mask(hidden.shape[1], hidden.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.head(nn.functional.normalize(hidden, dim=-1)).flatten(0, 1)
        return {"loss": nn.functional.cross_entropy(logits, input_ids[:, 1:].flatten())}


def build(name, with_weights=True):
    with torch.device("cpu" if with_weights else "meta"):
        if shape := shape_of(name):
            return Decoder(*shape)
        from transformers import AutoConfig, AutoModelForCausalLM

        if with_weights:
            model = AutoModelForCausalLM.from_pretrained(name, dtype=WORK.dtype).train()
        else:
            config = AutoConfig.from_pretrained(name)
            model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, WORK.dtype))
        if not WORK.has_lora:
            return model
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(r=LORA_RANK, target_modules="all-linear"))


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


def tokenize(name, text):
    if shape_of(name):
        return list(text.encode())
    from transformers import AutoTokenizer, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    return AutoTokenizer.from_pretrained(name)(text)["input_ids"]


def loss_of(model, batch):
    return model(**batch, use_cache=False)["loss"]


def plain_steps(model, parameters, loss_of=loss_of):
    optimizer = torch.optim.AdamW(parameters, lr=RATE, fused=True)

    def step(batch):
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        model.zero_grad()
        return loss.item()

    return step


def make_plain(name, wrap=lambda model: model):
    model = build(name)
    return plain_steps(wrap(model), trained(model))


def make_floor(name):
    model, shares = build(name), [[] for _ in range(WORLD)]
    for parameter in sorted(trained(model), key=torch.numel, reverse=True):
        min(shares, key=lambda share: sum(map(torch.numel, share))).append(parameter)
    return plain_steps(model, shares[RANK])


def make_shoal(name, compiles=False, is_ordinary=False, **settings):
    model = build(name, with_weights=RANK == 0)
    optimizer = torch.optim.AdamW(trained(model), lr=RATE)
    engine = shoal.Engine(model, optimizer, shoal.Config(device="cpu", **settings))
    model = torch.compile(model) if compiles else model

    def step(batch):
        loss = loss_of(model, batch)
        if is_ordinary:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            engine.backward(loss)
            engine.step()
        return loss.item()

    step.digest = partial(digest_of, engine)
    return step


def digest_of(engine):
    return digest(torch.cat([each.flatten() for each in engine.state_dict().values()]))


def with_ddp(model):
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def make_trl(name):
    """Its own packing, collator and loss, in the same loop as the others."""
    import datasets
    import trl
    from transformers import AutoTokenizer

    model, tokenizer = build(name), AutoTokenizer.from_pretrained(name)
    settings = {"packing": True, "gradient_checkpointing": False, "bf16": False, "use_cpu": True}
    config = trl.SFTConfig(tempfile.mkdtemp(), report_to=[], **settings)
    data = datasets.Dataset.from_dict({"input_ids": [[1, 2]]})
    trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)

    def packed_loss(wrapped, batch):
        kept, lengths = batch["attention_mask"] == 1, batch["attention_mask"].sum(1).tolist()
        row = {key: batch[key][kept].tolist() for key in ("input_ids", "labels")}
        return trainer.compute_loss(
            wrapped, trainer.data_collator([row | {"seq_lengths": lengths}])
        )

    return plain_steps(with_ddp(model), trained(model), packed_loss)


def make_limit(name, library):
    """Does as much arithmetic as a step needs, in one product of the MLP's shape, in the cache."""
    from transformers import AutoConfig

    config, dtype = AutoConfig.from_pretrained(name), getattr(torch, WORK.dtype)
    x = torch.randn(512, config.hidden_size, dtype=dtype)
    weight = torch.randn(config.intermediate_size, config.hidden_size, dtype=dtype)
    multiply = LIBRARIES[library](x, weight)
    torch.testing.assert_close(torch.as_tensor(multiply()), x @ weight.T, rtol=0.02, atol=0.02)

    def step(batch):
        flops = WORK.flops(config, batch["input_ids"].shape[1])
        for _ in range(round(flops / (2 * len(x) * weight.numel()))):
            multiply()

    return step


def make_fsdp2(name, replicas=1, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    axes = {"replicate": replicas} if replicas > 1 else {}
    axes["shard"] = WORLD // replicas
    mesh = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
    model = build(name)
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh, **options)
    fully_shard(model, mesh=mesh, **options)
    return plain_steps(model, trained(model))


def make_zero(name, stage):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    model = build(name)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage},
    }
    optimizer = torch.optim.AdamW(trained(model), lr=RATE, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(batch):
        loss = loss_of(engine, batch)
        engine.backward(loss)
        engine.step()
        return loss.item()

    return step


MAKERS = {
    "plain": make_plain,
    "floor": make_floor,
    "shoal": make_shoal,
    **{f"stage{n}": partial(make_shoal, placement="partitioned", stage=n) for n in range(4)},
    "ordinary": partial(make_shoal, is_ordinary=True),
    "ordinary3": partial(make_shoal, is_ordinary=True, placement="partitioned"),
    "shoal-compiled": partial(make_shoal, compiles=True),
    "plain-compiled": partial(make_plain, wrap=torch.compile),
    "ddp": partial(make_plain, wrap=with_ddp),
    "ddp-compiled": partial(make_plain, wrap=lambda model: torch.compile(with_ddp(model))),
    "trl": make_trl,
    "fsdp2": make_fsdp2,
    "hybrid": partial(make_shoal, replicas=TASK["hosts"]),
    "hybrid-bf16": partial(make_shoal, replicas=TASK["hosts"], reduce_dtype="bf16"),
    "hsdp": partial(make_fsdp2, replicas=TASK["hosts"]),
    "hsdp-tuned": partial(make_fsdp2, replicas=TASK["hosts"], reshard_after_forward=False),
    "zero2": lambda name: make_zero(name, 2),
    "zero3": lambda name: make_zero(name, 3),
}


def main(kind, backend, model, lengths, steps, batch, cpus, pipe, work, libraries, hosts):
    def tell(**news):
        dist.barrier()
        if RANK == 0:
            os.write(pipe, json.dumps(news).encode() + b"\n")

    os.sched_setaffinity(0, cpus)
    if WORK.is_avx2:
        _native.use_instruction_set("avx2")
    dist.init_process_group(backend)
    text = "".join(topics.values())[: 8 * batch * sum(lengths) * (steps + 3)]
    stream = torch.tensor(tokenize(model, text))
    tell(watch="loading")
    step = MAKERS[kind](model)

    for length in lengths:
        rows = WORK.rows(length)
        wanted = (steps + 3) * batch * len(rows) * max(rows)[0]
        texts = stream.repeat(wanted // len(stream) + 1)[:wanted].view(steps + 3, WORLD, -1)
        batches = [WORK.batch(each[RANK], length, batch // WORLD) for each in texts]
        tell(watch=length)
        for each in batches[:2]:
            step(each)
        # Reading a process's memory slows it down, so that is not done in the timed steps.
        tell(watch=None)
        results, limits = [], [make_limit(model, library) for library in libraries]
        for each in batches[2:-1]:
            started = time.perf_counter()
            loss = step(each)
            results.append([loss, time.perf_counter() - started])
            for limit in limits:  # Between the steps, since a shared host's speed drifts.
                started = time.perf_counter()
                limit(each)
                results[-1].append(time.perf_counter() - started)
                dist.barrier()
        tell(watch=length)
        step(batches[-1])
        dist.all_reduce(means := torch.tensor(results, dtype=torch.float64) / WORLD)
        losses, seconds, *by_library = means.T.tolist()
        limits = dict(zip(libraries, by_library, strict=True))
        tell(watch=None)
        weights = step.digest() if hosts > 1 and hasattr(step, "digest") else ""
        results = {"seconds": seconds, "loss": losses[-1], "limits": limits, "digest": weights}
        tell(watch=None, length=length, **results)
    del step  # If DDP outlived the group, it would hold the GIL as it waits for Gloo's threads.
    dist.destroy_process_group()


if __name__ == "__main__":
    main(**TASK)
