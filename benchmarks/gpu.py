"""Times training and decoding of a Llama on this host's GPUs, beside PyTorch's own ways and Liger.

The weights are random, so nothing is downloaded. Install liger-kernel, or leave it out with --only.
docs/benchmarks.md has the method and the figures.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from train import in_rounds
from transformers import LlamaConfig, LlamaForCausalLM
from works import WORKS

import shoal

# The shape of Llama 3.2 1B.
SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
CONFIG = LlamaConfig(**SHAPE, tie_word_embeddings=True, max_position_embeddings=1 << 17)
RATE, CLIP, WARM_UP, NEW_TOKENS = 1e-4, 1.0, 3, 128
DEVICE = "cuda"


def build():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return LlamaForCausalLM(CONFIG)


def ordinary_step(model, optimizer, autocasts=False):
    def step(ids):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocasts):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)


def make_shoal(**settings):
    model = build()
    config = shoal.Config(precision="bf16", clip_norm=CLIP, **settings)
    engine = shoal.Engine(model, adam(model), config)

    def step(ids):
        engine.backward(loss := model(input_ids=ids, labels=ids, use_cache=False).loss)
        engine.step()
        return loss.detach()

    return step


def make_ordinary():
    model = build()
    engine = shoal.Engine(model, optimizer := adam(model), shoal.Config(precision="bf16"))
    step = ordinary_step(model, optimizer)
    step.engine = engine
    return step


def make_ddp():
    model = torch.nn.parallel.DistributedDataParallel(build(), gradient_as_bucket_view=True)
    return ordinary_step(model, adam(model), autocasts=True)


def make_fsdp2(liger=False, compiles=False):
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    model = build()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for block in model.model.layers:
        if compiles:
            block.compile()
        fully_shard(block, mp_policy=policy)
    if compiles:
        model.loss_function = torch.compile(model.loss_function)
    fully_shard(model, mp_policy=policy)
    return ordinary_step(model, adam(model))


def make_decoder(with_shoal=False, **options):
    model = build().bfloat16().eval()
    generate = shoal.Engine(model).generate if with_shoal else model.generate
    options |= {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}

    def step(ids):
        prompt = ids[:1, :8]
        generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **options)

    return step


TRAINERS = {
    "shoal": ("Shoal", make_shoal),
    "ordinary": ("Shoal, the ordinary loop", make_ordinary),
    "unfused": ("Shoal, with torch's kernels", partial(make_shoal, kernels="torch")),
    "ddp": ("DDP under autocast", make_ddp),
    "fsdp2": ("FSDP2", make_fsdp2),
    "compiled": ("FSDP2, compiled", partial(make_fsdp2, compiles=True)),
    "liger": ("FSDP2 with Liger", partial(make_fsdp2, liger=True)),
}
DECODERS = {
    "generate": ("Shoal", partial(make_decoder, with_shoal=True)),
    "transformers": ("Transformers", make_decoder),
}
CONTESTANTS = TRAINERS | DECODERS


def timed(function):
    torch.cuda.synchronize()
    started = time.perf_counter()
    result = function()
    torch.cuda.synchronize()
    return time.perf_counter() - started, result


def measure_limits():
    """The FLOP/s of a large product, and the bytes that a read of memory takes in each second."""
    square = torch.randn(8192, 8192, dtype=torch.bfloat16, device=DEVICE)
    words = torch.randn(1 << 30, device=DEVICE)
    product, read = (
        statistics.median(timed(lambda f=f: [f() for _ in range(20)])[0] / 20 for _ in range(5))
        for f in (lambda: square @ square, words.sum)
    )
    return 2 * 8192**3 / product, words.nbytes / read


def measure(key, options):
    """For each shape of batch: the steps' times, the allocator's peak, and the last loss."""
    step, results = CONTESTANTS[key][1](), {}
    for rows, length in options.batches if key in TRAINERS else [(1, 8)]:
        torch.manual_seed(1 + dist.get_rank())
        batches = torch.randint(1000, (WARM_UP + options.steps, rows, length), device=DEVICE)
        try:
            for ids in batches[: WARM_UP if key in TRAINERS else 1]:
                step(ids)
        except torch.OutOfMemoryError:
            print(f"{key} has too little memory for {rows} × {length} tokens.", flush=True)
            break
        torch.cuda.reset_peak_memory_stats()
        steps = batches[WARM_UP:] if key in TRAINERS else batches[:2]
        seconds, losses = zip(*(timed(partial(step, ids)) for ids in steps), strict=True)
        results[rows, length] = seconds, torch.cuda.max_memory_allocated(), float(losses[-1] or 0)
    return results


def run_rank(work, rank, ranks, folder, pipe):
    os.environ["LOCAL_RANK"] = str(rank)
    torch.cuda.set_device(rank)
    store = dist.FileStore(f"{folder}/store", ranks)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks)
    result = work()
    if rank == 0:
        pipe.send(result)
    dist.destroy_process_group()


def on_each_gpu(work, ranks):
    """Rank 0's result. Ranks are forked from a server that has the imports, and no CUDA context."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["shoal.engine", LlamaForCausalLM.__module__])
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        job = [
            context.Process(target=run_rank, args=(work, rank, ranks, folder, theirs))
            for rank in range(ranks)
        ]
        for process in job:
            process.start()
        for process in job:
            process.join()
    if any(process.exitcode for process in job):
        sys.exit("A rank failed.")
    return ours.recv()


def median_time(rounds):
    return statistics.median(each for seconds, _, _ in rounds for each in seconds)


def spread(rounds, scale):
    medians = [scale * statistics.median(seconds) for seconds, _, _ in rounds]
    return f"{min(medians):.4g} to {max(medians):.4g}"


def report_training(results, rows, length, rate):
    limit = rows * WORKS["dense"].flops(CONFIG, length) / rate
    print(f"\n{rows} × {length} tokens a GPU: {1e3 * limit:.1f} ms at {rate / 1e12:.0f} TFLOP/s\n")
    print("| | ms/step | rounds | FSDP2 ÷ this | ÷ limit | GB | loss |\n" + "|---" * 7 + "|")
    for key, rounds in results.items():
        seconds, (_, peak, loss) = median_time(rounds), rounds[-1]
        lead = f"{median_time(results['fsdp2']) / seconds:.2f}" if "fsdp2" in results else ""
        cells = [TRAINERS[key][0], f"{1e3 * seconds:.1f}", spread(rounds, 1e3), lead]
        cells += [f"{seconds / limit:.2f}", f"{peak / 1e9:.1f}", f"{loss:.4f}"]
        print(f"| {' | '.join(cells)} |")


def report_decoding(results, bandwidth):
    with torch.device("meta"):
        limit = 2 * LlamaForCausalLM(CONFIG).num_parameters() / bandwidth
    print(f"\nDecoding: reading the weights takes {1e3 * limit:.2f} ms\n")
    print("| | ms per token | rounds | ÷ reading |\n" + "|---" * 4 + "|")
    for key, rounds in results.items():
        seconds = median_time(rounds) / NEW_TOKENS
        cells = [f"{1e3 * seconds:.2f}", spread(rounds, 1e3 / NEW_TOKENS), f"{seconds / limit:.2f}"]
        print(f"| {DECODERS[key][0]} | {' | '.join(cells)} |")


def main():
    def shape(text):
        return tuple(map(int, text.split("x")))

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count())
    parser.add_argument("--batches", type=shape, nargs="+", default=[(1, 2048), (8, 2048)])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="timed steps per round and batch")
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    options = parser.parse_args()
    if not options.ranks:
        parser.error("there is no GPU here")

    rate, bandwidth = on_each_gpu(measure_limits, 1)
    training, decoding = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for number, key in in_rounds(options.only, options.rounds):
        print(f"round {number} of {options.rounds}: {key}", file=sys.stderr)
        ranks = options.ranks if key in TRAINERS else 1
        for batch, result in on_each_gpu(partial(measure, key, options), ranks).items():
            (training[batch] if key in TRAINERS else decoding)[key].append(result)
    for batch, results in training.items():
        report_training(results, *batch, rate)
    if decoding:
        report_decoding(decoding, bandwidth)


if __name__ == "__main__":
    main()
