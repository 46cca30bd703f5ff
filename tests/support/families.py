"""Small models of each family that can be split, and a run of them, split or in plain PyTorch."""

import torch
import transformers

import shoal
from tests.support import small_models, toys

# Five key-value heads and these widths divide evenly among no ranks.
SIZES = {
    "vocab_size": toys.VOCABULARY,
    "hidden_size": 40,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 10,
    "num_key_value_heads": 5,
    "head_dim": 4,
    "max_position_embeddings": 64,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": None,
}
EXPERTS = {"moe_intermediate_size": 40, "num_experts": 5, "num_experts_per_tok": 2}
OPTIONS = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"attention_bias": True},
    "mistral": {"sliding_window": 4},
    "phi3": {},
    "gpt2": dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "mixtral": {"num_local_experts": 5, "intermediate_size": 40},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 20},
    "qwen3_moe": EXPERTS,
}


def build(family, **options):
    """A name that ends in "+lora" gets adapters."""
    torch.manual_seed(0)
    kind, _, lora = family.partition("+")
    sizes = {k: v for k, v in SIZES.items() if kind != "gpt2" or k != "num_key_value_heads"}
    config = transformers.AutoConfig.for_model(kind, **sizes | OPTIONS.get(kind, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # Biases of zero would hide being added twice.
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return small_models.with_lora(model) if lora else model


def samples(count, length=11):
    """Padded on either side, by different amounts."""
    rows = []
    for number, tokens in enumerate(toys.sentences(count, length)):
        mask = torch.ones_like(tokens)
        mask[: number % 3], mask[length - number % 4 :] = 0, 0
        labels = tokens.masked_fill(mask * mask.roll(1) == 0, -100)
        rows.append({"input_ids": tokens, "attention_mask": mask, "labels": labels})
    return rows


def count_targets(batch):
    return int((batch["labels"][:, 1:] != -100).sum())


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.3, momentum=0.9)


DATA, BATCH, MICRO_BATCH = samples(16), 6, 2  # Three steps, with three micro-batches or two.


def train_with_torch(family):
    model, figures = build(family), []
    optimizer = sgd(model)
    for start in range(0, len(DATA), BATCH):
        batch = torch.utils.data.default_collate(DATA[start : start + BATCH])
        (loss := model(**batch).loss).backward()
        figures.append(
            [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        )
        optimizer.step(), optimizer.zero_grad()
    return torch.tensor(figures), dict(model.state_dict())


def start(family, optimizer=sgd, **settings):
    model = build(family) if isinstance(family, str) else family
    return model, shoal.Engine(model, optimizer(model), shoal.Config(clip_norm=1.0, **settings))


def take_steps(model, engine, until=3):
    figures, batches = [], engine.batches(DATA, BATCH, MICRO_BATCH, shuffle=False)
    while engine.step_count < until:
        for batch in next(batches):
            engine.backward(model(**batch).loss, weight=count_targets(batch))
        stats = engine.step()
        figures.append([stats.loss, stats.grad_norm])
    return torch.tensor(figures), dict(engine.state_dict())


def degrees(tensor=1, sequence=1, expert=1):
    return {"tensor_parallel": tensor, "sequence_parallel": sequence, "expert_parallel": expert}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
