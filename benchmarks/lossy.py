"""Trains a small language model with each lossy method, beside the exact run that it stands for.

    shoal run -n 2 benchmarks/lossy.py --plot docs/lossy.png

docs/benchmarks.md has the method and the figures.
"""

import argparse
import math
import sysconfig
import warnings
from functools import partial
from pathlib import Path

import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shoal
from shoal.optim import OneBitAdam, OneBitLamb

LENGTH, BATCH, HELD_OUT, STEPS, EVALUATIONS = 64, 32, 1024, 1000, 20
NEVER = 1 << 30
adamw = partial(torch.optim.AdamW, lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1)
adam = partial(OneBitAdam, lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1)
lamb = partial(OneBitLamb, lr=1e-2, betas=(0.9, 0.99), weight_decay=0.1)
ZERO_PLUS_PLUS = {"replicas": 2, "gather_dtype": "int8", "reduce_dtype": "int4"}
WARM_UP = STEPS // 5
DILOCO = partial(shoal.DiLoCo, interval=25, dtype="int4")


def zenflow(**settings):
    return {"offload": shoal.Offload(optimizer="host", zenflow=shoal.ZenFlow(**settings))}


# Each run's baseline, optimizer and settings. LoRA starts from the weights that AdamW ends with.
RUNS = {
    "AdamW": (None, adamw, {}),
    "AdamW, another order of samples": ("AdamW", adamw, {"seed": 1}),
    "bf16 state": ("AdamW", adamw, {"optimizer_state": "bf16"}),
    "8-bit state": ("AdamW", adamw, {"optimizer_state": "8bit"}),
    "ZeRO++": ("AdamW", adamw, ZERO_PLUS_PLUS),
    "ZeRO++ with LoCo": ("AdamW", adamw, ZERO_PLUS_PLUS | {"loco": shoal.LoCo()}),
    "ZenFlow": ("AdamW", adamw, zenflow(warmup_steps=WARM_UP, lr_factor=3, topk_ratio=0.3)),
    "DiLoCo": ("AdamW", adamw, {"diloco": DILOCO(warmup_steps=WARM_UP, lr=1.0, momentum=0.5)}),
    "Adam, never frozen": (None, partial(adam, freeze_step=NEVER), {}),
    "1-bit Adam": ("Adam, never frozen", partial(adam, freeze_step=WARM_UP), {}),
    "LAMB, never frozen": (None, partial(lamb, freeze_step=NEVER), {}),
    "1-bit LAMB": ("LAMB, never frozen", partial(lamb, freeze_step=WARM_UP), {}),
    "LoRA": (None, adamw, {}),
    "LoRA on int8": ("LoRA", adamw, {"quantize": "int8"}),
    "LoRA on NF4": ("LoRA", adamw, {"quantize": "nf4"}),
}
USUAL = list(RUNS)
RUNS |= {  # What the settings above are worth.
    "ZenFlow, a tenth of the columns": ("AdamW", adamw, zenflow(warmup_steps=WARM_UP, lr_factor=4)),
    "ZenFlow's defaults": ("AdamW", adamw, zenflow()),
    "DiLoCo, the paper's outer step": ("AdamW", adamw, {"diloco": DILOCO(warmup_steps=WARM_UP)}),
    "DiLoCo, no warm-up either": ("AdamW", adamw, {"diloco": DILOCO()}),
}


def read_corpus():
    """The bytes of Python's top-level modules, as rows: for training, for LoRA, and held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
    rows = text[: len(text) // LENGTH * LENGTH].view(-1, LENGTH).long()
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return *rows[HELD_OUT:].chunk(2), rows[:HELD_OUT]


def build(width=128, layers=2):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = LlamaConfig(vocab_size=256, num_attention_heads=4, tie_word_embeddings=True, **sizes)
    return LlamaForCausalLM(config)


def rate(step):
    return min((step + 1) / 50, (1 + math.cos(math.pi * step / STEPS)) / 2)


def train(model, make_optimizer, settings, rows, held_out):
    """Returns the held-out losses and the last weights."""
    optimizer = make_optimizer([each for each in model.parameters() if each.requires_grad])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    config = shoal.Config(clip_norm=1.0, **settings)
    engine, curve = shoal.Engine(model, optimizer, config, scheduler=scheduler), []
    batches = engine.batches(rows, BATCH, BATCH // engine.world_size, epochs=None, drop_last=True)
    while engine.step_count < STEPS:
        for batch in next(batches):
            engine.backward(model(input_ids=batch, labels=batch).loss)
        if not engine.step().step % (STEPS // EVALUATIONS):
            with engine.gathered(), torch.no_grad():
                ours = held_out.chunk(engine.world_size)[engine.rank]
                loss = sum(model(input_ids=b, labels=b).loss for b in ours.split(64)) / (
                    len(ours) / 64
                )
            curve.append(engine.all_reduce(loss.item(), "mean"))
    weights = engine.state_dict()
    engine.close()
    return curve, weights


def plot(curves, path):
    from matplotlib import pyplot

    figure, (whole, ratios) = pyplot.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    steps = [STEPS // EVALUATIONS * (at + 1) for at in range(EVALUATIONS)]
    for color, (name, curve) in zip(pyplot.cm.tab20.colors, curves.items(), strict=False):
        baseline = curves.get(RUNS[name][0])
        whole.plot(steps, curve, "-" if baseline else "--", color=color, label=name, linewidth=1.2)
        if baseline:
            excess = [100 * (a / b - 1) for a, b in zip(curve, baseline, strict=True)]
            ratios.plot(steps, excess, color=color, linewidth=1.2)
    ratios.axhline(2, color="grey", linestyle=":")
    whole.set(xlabel="Step", ylabel="Held-out loss (nats a byte)")
    ratios.set(xlabel="Step", ylabel="Above its exact run (%)", ylim=(-6, 12))
    figure.legend(loc="outside right center", fontsize=8, frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=USUAL)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Offload to the host saves nothing")
    first, second, held_out = read_corpus()
    curves, pretrained = {}, None
    for name in options.only:
        (baseline, optimizer, settings), model = RUNS[name], build()
        if is_lora := name.startswith("LoRA"):
            model.load_state_dict(pretrained)
            model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
        curves[name], weights = train(
            model, optimizer, settings, second if is_lora else first, held_out
        )
        pretrained = weights if name == "AdamW" else pretrained
        if torch.distributed.get_rank() == 0:
            last, exact = curves[name][-1], curves.get(baseline)
            print(
                f"{name:32} {last:.4f}", f"{last / exact[-1] - 1:+.1%}" if exact else "", flush=True
            )
    if options.plot and torch.distributed.get_rank() == 0:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
