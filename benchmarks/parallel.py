"""Times a split model's generation and training step, and measures its activations.

docs/benchmarks.md has the method and the figures.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM

import shoal
from shoal.comm import mesh

NEW_TOKENS, STEP_TOKENS = 48, 128
# Each part's contestants, with their ranks. Ratios are to the first.
PARTS = {
    "generation, ms per token": {"Shoal": 2, "the same split over Gloo": 2, "one process": 1},
    "training step, s": {"Shoal": 2, "parallelize_module over Gloo": 2, "one process": 1},
    "activations of a rank, MB": {
        "unsplit": 1,
        "sequence_parallel=2": 2,
        "tensor_parallel=2": 2,
        "sequence_parallel=2 sequence_chunk=512": 2,
        "tensor_parallel=2 sequence_chunk=512": 2,
    },
}


def tokens_of(model, length):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (1, length), generator=generator)


def timed(work, count):
    work()
    times = []
    for _ in range(count):
        dist.barrier()
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return times


def generation(name, options):
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    prompt, generate, made = tokens_of(model, 8), model.generate, []
    if name != "one process":
        mesh.BACKEND = "gloo" if "Gloo" in name else mesh.BACKEND
        generate = shoal.Engine(model, config=shoal.Config(tensor_parallel=2)).generate
    settings = dict.fromkeys(["max_new_tokens", "min_new_tokens"], NEW_TOKENS)
    times = timed(lambda: made.append(generate(prompt, do_sample=False, **settings)), 3)
    return [1000 * each / NEW_TOKENS for each in times], made[-1].sum().item()


def training(name, options):
    # Torch splits only evenly, so the heads are regrouped into twelve over four.
    config = AutoConfig.from_pretrained(options.model)
    config.num_attention_heads, config.num_key_value_heads = 12, 4
    config.head_dim = config.hidden_size // 12
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tokens, losses = tokens_of(model, STEP_TOKENS), []
    if "parallelize" in name:
        styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
        plan = {key: styles[style]() for key, style in config.base_model_tp_plan.items()}
        parallelize_module(model.model, dist.init_device_mesh("cpu", (2,)), plan)
    kinds = {type(parameter.data) for parameter in model.parameters()}
    groups = [{"params": [p for p in model.parameters() if type(p.data) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, 1e-4, fused=True)
    engine = name == "Shoal" and shoal.Engine(model, optimizer, shoal.Config(tensor_parallel=2))

    def step():
        losses.append(loss := model(input_ids=tokens, labels=tokens, use_cache=False).loss)
        if engine:
            engine.backward(loss), engine.step()
        else:
            loss.backward(), optimizer.step(), optimizer.zero_grad()

    step()
    return timed(step, 3), round(losses[-1].item(), 3)


def activations(name, options):
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    settings = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", name)}
    engine = shoal.Engine(model, torch.optim.SGD(model.parameters()), shoal.Config(**settings))

    def run(length):
        tokens = tokens_of(model, length)
        engine.backward(loss := model(input_ids=tokens, labels=tokens, use_cache=False).loss)
        return round(loss.item(), 3)

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    run(16)  # It touches the weights and their gradients.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
    before, loss = resident("VmRSS"), run(options.length)
    return [engine.all_reduce(resident("VmHWM") - before, "max") / 1e6], loss


def run_once(part, name):
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, "-m", "shoal", "run", "-n", str(PARTS[part][name]), __file__]
        command += [*sys.argv[1:], "--run", part, name, file.name]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"{name} failed:\n{result.stderr[-4000:]}")
        return json.load(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--length", type=int, default=2048, help="of the sequence, for activations")
    parser.add_argument("--only", default="", help="The first word of one table.")
    parser.add_argument("--run", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        part, name, path = options.run
        dist.init_process_group("gloo")
        measure = dict(zip(PARTS, (generation, training, activations), strict=True))[part]
        result = measure(name, options)
        if dist.get_rank() == 0:
            Path(path).write_text(json.dumps(result))
        dist.destroy_process_group()
        return
    for part, contestants in PARTS.items():
        if not part.startswith(options.only):
            continue
        names, rounds, checks = list(contestants), defaultdict(list), {}
        for number in range(1 if "MB" in part else options.rounds):
            for name in names[number % 3 :] + names[: number % 3]:
                figures, checks[name] = run_once(part, name)
                rounds[name].append(figures)
        medians = {
            name: statistics.median(x for each in rounds[name] for x in each) for name in names
        }
        print(f"\n| | {part} | rounds | ratio | check |\n" + "|---" * 5 + "|")
        for name, median in medians.items():
            each = sorted(map(statistics.median, rounds[name]))
            spread, ratio = f"{each[0]:.4g} to {each[-1]:.4g}", median / medians[names[0]]
            print(
                f"| {name} | {median:.4g} | {spread} | {ratio:.2f} | {checks[name]} |", flush=True
            )


if __name__ == "__main__":
    main()
