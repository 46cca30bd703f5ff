"""The jobs whose memory `memory.py` measures. Each says in a file which phase it is in."""

import argparse
import gc
import inspect
import json
import os
import statistics
import time
from pathlib import Path

import peft
import torch
import xxhash
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import shoal
from shoal import _native

TOKENS, STEPS = 256, 4  # Of a micro-batch, of which a step has two.


class Job:
    def __init__(self, model, result, scratch):
        files = ["*.json", "*.txt", "*.safetensors"]
        self.folder = (
            model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files)
        )
        self.result, self.scratch, self.is_first = Path(result), scratch, os.environ["RANK"] == "0"

    def enter(self, phase):
        """It waits, so that a sample falls in each phase, and none in two."""
        time.sleep(0.5)
        if self.is_first:
            self.result.with_name("phase").write_text(phase)
        time.sleep(0.5)

    def text(self, rows, length):
        """The source of Python's argparse and inspect."""
        source = inspect.getsource(argparse) + inspect.getsource(inspect)
        tokenizer = AutoTokenizer.from_pretrained(self.folder)
        tokens = tokenizer(source, return_tensors="pt", verbose=False).input_ids[0]
        return tokens[: rows * length].view(rows, length).clone()

    def on_meta(self, dtype):
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(
                AutoConfig.from_pretrained(self.folder), dtype=dtype
            )

    def train(self, model, engine, rows):
        self.enter("training")
        losses, seconds = [], []
        for micro_batches in engine.batches(rows, 2, 1, shuffle=False):
            started = time.perf_counter()
            for batch in micro_batches:
                engine.backward(model(input_ids=batch, labels=batch).loss)
            losses.append(engine.step().loss)
            seconds.append(time.perf_counter() - started)
        self.enter("done")
        return {"losses": losses, "seconds": statistics.median(seconds)}


def recompute(model):
    model.config.use_cache = False
    enable = getattr(model, "activation_checkpointing_enable", None)  # Its newer name.
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})


def with_lora(model):
    """With the same adapters wherever the base weights are."""
    recompute(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    torch.manual_seed(0)
    for name, module in model.named_modules():
        if name.endswith(("lora_A.default", "lora_B.default")):
            values = torch.randn(module.weight.shape) * 0.02 * ("lora_A" in name)
            module.weight = torch.nn.Parameter(values)
    return model.train(), torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 1e-3
    )


def settle(job, phase):
    gc.collect()
    _native.release_free_blocks()
    _native.release_freed_memory()
    job.enter(phase)


def qlora(job, quantize):
    rows, (model, optimizer) = job.text(2 * STEPS, TOKENS), with_lora(job.on_meta(torch.bfloat16))
    shoal.Engine  # noqa: B018 (It imports the engine.)
    settle(job, "idle")
    job.enter("loading")
    engine = shoal.Engine(model, optimizer, shoal.Config(quantize=quantize), init=job.folder)
    return job.train(model, engine, rows)


def peft_on_bitsandbytes(job):
    rows, losses, seconds = job.text(2 * STEPS, TOKENS), [], []
    nf4 = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": torch.bfloat16}
    config = BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{k}": v for k, v in nf4.items()})
    settle(job, "idle")
    job.enter("loading")
    base = AutoModelForCausalLM.from_pretrained(
        job.folder, dtype=torch.bfloat16, quantization_config=config
    )
    model, optimizer = with_lora(base)
    job.enter("training")
    for batch in rows.split(2):
        started = time.perf_counter()
        (loss := model(input_ids=batch, labels=batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
    return {"losses": losses, "seconds": statistics.median(seconds)}


def disk(job, on_disk):
    rows, model = job.text(2 * STEPS, TOKENS), job.on_meta(torch.bfloat16).train()
    recompute(model)
    offload = (
        shoal.Offload(optimizer="disk", weights="disk", folder=job.scratch) if on_disk else None
    )
    settle(job, "loading")
    config, optimizer = (
        shoal.Config(clip_norm=1.0, offload=offload),
        torch.optim.AdamW(model.parameters(), 1e-4),
    )
    engine = shoal.Engine(model, optimizer, config, init=job.folder)
    result, digest = job.train(model, engine, rows), xxhash.xxh3_64()
    for values in engine.state_dict().values():
        digest.update(values.numpy().tobytes())
    # Weights, master weights, gradient sums and two moments.
    state = (2 + 4 * 4) * sum(each.numel() for each in model.parameters())
    return result | {"digest": digest.hexdigest(), "state": state}


def long(job, tokens, chunk, on_disk):
    """A first, short step makes the state, and with a rate of 0 leaves the weights as they are."""
    batch, model = job.text(1, tokens), job.on_meta(torch.float32).train()
    offload = shoal.Offload(activations="disk", folder=job.scratch) if on_disk else None
    ranks, optimizer = int(os.environ["WORLD_SIZE"]), torch.optim.AdamW(model.parameters(), 0.0)
    config = shoal.Config(sequence_chunk=chunk, sequence_parallel=ranks, offload=offload)
    engine = shoal.Engine(model, optimizer, config, init=job.folder)
    engine.backward(model(input_ids=batch[:, :8], labels=batch[:, :8]).loss)
    engine.step()
    optimizer.param_groups[0]["lr"] = 1e-5
    settle(job, "idle")
    job.enter("training")
    started = time.perf_counter()
    engine.backward(model(input_ids=batch, labels=batch).loss)
    return {"loss": engine.step().loss, "seconds": time.perf_counter() - started}


@torch.no_grad()
def loss(job, tokens):
    model, batch = (
        AutoModelForCausalLM.from_pretrained(job.folder, dtype=torch.float32),
        job.text(1, tokens),
    )
    return {"loss": model(input_ids=batch, labels=batch, use_cache=False).loss.item()}


def run(name, model, result, scratch, **settings):
    jobs = {"qlora": qlora, "peft": peft_on_bitsandbytes, "disk": disk, "long": long, "loss": loss}
    figures = jobs[name](job := Job(model, result, scratch), **settings)
    if job.is_first:
        job.result.write_text(json.dumps(figures))
