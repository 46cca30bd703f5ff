"""Times greedy decoding of one prompt, beside Transformers, llama.cpp and reading the weights once.

docs/benchmarks.md has the method and the figures.
"""

import argparse
import copy
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from train import ON_CPUS, in_rounds

import shoal
from shoal.kernels import ops

PROMPT = 8  # Tokens.
READS = 20


def timed(function, count):
    def run():
        started = time.perf_counter()
        function()
        return (time.perf_counter() - started) / count

    return run


def write_gguf(model, path):
    """With the model's weights, and no tokenizer, which llama-bench does not need."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        name, weight = names.get_name(name, try_suffixes=[".weight"]), weight.detach()
        if weight.dtype == torch.bfloat16 and weight.ndim == 2:
            raw = weight.view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run_llama_cpp(program, path, tokens):
    """Its cache has 16 bits whatever the weights have, as llama-bench offers no more."""
    command = [program, "-m", path, "-p", "0", "-n", str(tokens), "-r", "1", "-o", "json"]
    command += ["-t", str(torch.get_num_threads())]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return 1 / result["avg_ts"]


def measure(dtype, options, folder):
    plain = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    plain, model = copy.deepcopy(plain), copy.deepcopy(plain)  # Out of the mapped file.
    engine, prompt = shoal.Engine(model), torch.arange(100, 100 + PROMPT)[None]
    greedy = {"max_new_tokens": options.tokens, "do_sample": False, "eos_token_id": None}
    greedy |= {"attention_mask": torch.ones_like(prompt), "pad_token_id": 0}
    weights = torch.cat([each.detach().flatten() for each in plain.parameters()])
    words = weights[: len(weights) // 4096 * 4096].view(-1, 4096)
    reads = {
        "sum": words.view(torch.int64).sum,
        "product": partial(ops.matmul, words[:1], words.T, None),
    }
    contestants = {
        "Shoal": timed(partial(engine.generate, prompt, **greedy), options.tokens),
        "Transformers": timed(partial(plain.generate, prompt, **greedy), options.tokens),
    }
    for name, read in reads.items():
        contestants[f"reading the weights, by a {name}"] = timed(
            lambda read=read: [read() for _ in range(READS)], READS
        )
    if options.llama_bench:
        write_gguf(plain, path := Path(folder, f"{dtype}.gguf"))
        contestants["llama.cpp"] = partial(run_llama_cpp, options.llama_bench, path, options.tokens)

    seconds = {name: [] for name in contestants}
    for _, name in in_rounds(list(contestants), options.rounds + 1):
        seconds[name].append(contestants[name]())
    times = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    limit = min(time for name, time in times.items() if name.startswith("reading"))
    ours, theirs = engine.generate(prompt, **greedy), plain.generate(prompt, **greedy)
    same = int((ours == theirs).cumprod(1).sum()) - PROMPT
    print(f"\n{dtype}, {weights.nbytes / 1e6:.0f} MB. The first {same} tokens are Transformers'.\n")
    print("| | ms per token | rounds | Transformers ÷ this | ÷ reading |\n" + "|---" * 5 + "|")
    for name, each in times.items():
        spread = f"{1e3 * min(seconds[name][1:]):.1f} to {1e3 * max(seconds[name][1:]):.1f}"
        ratios = f"{times['Transformers'] / each:.2f} | {each / limit:.2f}"
        print(f"| {name} | {1e3 * each:.1f} | {spread} | {ratios} |", flush=True)
    engine.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ON_CPUS["model"], help="a Llama on the Hub")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--llama-bench", default=shutil.which("llama-bench"), help="its path")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        for dtype in options.dtypes:
            measure(dtype, options, folder)


if __name__ == "__main__":
    main()
