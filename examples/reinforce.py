"""Teaches a tiny language model to count on from its prompt, by rewards alone.

    shoal run -n 2 examples/reinforce.py --tensor-parallel 2

Each prompt gets a group of samples, and those that beat the group's mean are made more likely, as
in GRPO. It needs Transformers, and downloads nothing.
"""

import argparse

import torch
from torch.nn.functional import cross_entropy
from transformers import LlamaConfig, LlamaForCausalLM

import shoal

DIGITS, SAMPLES, LENGTH = 10, 16, 3


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    options = parser.parse_args()

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=DIGITS, num_hidden_layers=2, eos_token_id=None, **sizes)
    )
    config = shoal.Config(clip_norm=1.0, tensor_parallel=options.tensor_parallel)
    engine = shoal.Engine(model, torch.optim.AdamW(model.parameters(), lr=2e-3), config)

    prompts = (torch.arange(DIGITS)[:, None] + torch.arange(2)) % DIGITS
    for micro_batches in engine.batches(prompts, DIGITS, DIGITS // 2, epochs=options.steps):
        # Every rank calls generate once, even one whose share of the prompts is empty.
        ours, timings = torch.cat([prompts[:0].to(engine.device), *micro_batches]), {}
        tokens = engine.generate(
            ours, samples=SAMPLES, timings=timings, do_sample=True, max_new_tokens=LENGTH
        )
        rewards = (tokens[:, 2:] == (tokens[:, 1:-1] + 1) % DIGITS).float()
        if len(tokens):
            groups = rewards.mean(1).view(-1, SAMPLES)
            advantages = (groups - groups.mean(1, keepdim=True)).flatten()
            logits = model(tokens, use_cache=False).logits[:, 1:-1]
            surprise = cross_entropy(logits.mT, tokens[:, 2:], reduction="none").sum(1)
            engine.backward((advantages * surprise).mean(), weight=len(tokens))
        step = engine.step().step
        reward = engine.all_reduce(rewards.sum().item()) / (DIGITS * SAMPLES * LENGTH)
        if engine.rank == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step}: reward {reward:.2f}, rollout {timings['total']:.0f} ms")


if __name__ == "__main__":
    main()
