"""The kinds of training step that the benchmarks time, and the arithmetic that each needs."""

import re
from dataclasses import dataclass

import torch

CHAT_LENGTHS = (50, 117, 183, 250)
LABELLED = 0.4  # The end of each chat.
LORA_RANK = 16
# What makes torch and its libraries act as on a CPU that has nothing newer.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass(frozen=True)
class Work:
    title: str
    dtype: str = "float32"
    has_chats: bool = False
    has_lora: bool = False
    is_avx2: bool = False

    def rows(self, length):
        """The tokens and the labels of each of a rank's rows."""
        if self.has_chats:
            return [(each, round(LABELLED * each)) for each in CHAT_LENGTHS]
        return [(length, length - 1)]

    def batch(self, stream, length, ranks):
        """The model's arguments for so many ranks' work, from the start of a stream of tokens."""
        tokens, labelled = torch.tensor(self.rows(length) * ranks, device=stream.device).T[
            ..., None
        ]
        ids = stream[: len(tokens) * tokens.max()].view(len(tokens), -1)
        if not self.has_chats:
            return {"input_ids": ids, "labels": ids}
        positions = torch.arange(ids.shape[1], device=ids.device)
        mask = positions < tokens
        labels = ids.where(mask & (positions >= tokens - labelled), -100)
        return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}

    def flops(self, config, length):
        """Of a rank's products in a Llama, less padding, masked scores and unused logits."""
        width, inner, layers = (
            config.hidden_size,
            config.intermediate_size,
            config.num_hidden_layers,
        )
        queries, keys = (
            heads * config.head_dim
            for heads in (config.num_attention_heads, config.num_key_value_heads)
        )
        shapes = [(width, queries)] * 2 + [(width, keys)] * 2 + [(width, inner)] * 3
        # Forward, the input's gradient, and that of a trained weight.
        passes = 2 if self.has_lora else 3
        by_token = passes * sum(a * b for a, b in shapes)
        by_token += self.has_lora * 3 * LORA_RANK * sum(a + b for a, b in shapes)
        return 2 * sum(
            layers * tokens * (by_token + 3 * queries * (tokens + 1))
            + labelled * passes * width * config.vocab_size
            for tokens, labelled in self.rows(length)
        )


WORKS = {
    "dense": Work("One sequence"),
    "chats": Work("4 padded chats", has_chats=True),
    "lora": Work(f"LoRA of rank {LORA_RANK}", has_lora=True),
    "bf16": Work("bf16 weights", "bfloat16"),
    "avx2": Work("One sequence, AVX2 only", is_avx2=True),
    "bf16-avx2": Work("bf16 weights, AVX2 only", "bfloat16", is_avx2=True),
}


def shape_of(name):
    """The blocks and width of a model such as "24x2048", or None for one of Hugging Face's."""
    match = re.fullmatch(r"(\d+)x(\d+)", name)
    return match and tuple(map(int, match.groups()))
