"""Tensor, sequence and expert parallelism against plain PyTorch."""

import copy
import functools
import os
import warnings

import pytest
import torch
from torch import nn

import shoal
from shoal import ConfigError, MismatchError
from shoal.parallel import chunked_loss
from tests.support import families, groups, ranks, toys
from tests.support.families import assert_close, degrees

DENSE = ["llama", "qwen2", "qwen3", "mistral", "phi3", "gpt2", "llama+lora", "gpt2+lora"]
SPARSE = ["mixtral", "qwen2_moe", "qwen3_moe"]


@functools.cache
def expected(family):
    with warnings.catch_warnings(action="ignore"):
        return families.train_with_torch(family)


def compare(names, size, recompute=False, **settings):
    def work(rank):
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        chunked_loss.CHUNK = 200
        results = []
        for family in names:
            model = families.build(family)
            recompute and model.activation_checkpointing_enable()
            results.append(families.take_steps(*families.start(model, **settings)))
        return results

    per_rank = groups.run(work, size) if isinstance(size, str) else ranks.run(work, size, 120)
    for number, family in enumerate(names):
        torch.testing.assert_close(
            per_rank[0][number],
            expected(family),
            rtol=1e-5,
            atol=1e-5,
            msg=lambda m: f"{family}: {m}",  # noqa: B023
        )
        toys.assert_same_tensors(per_rank[-1][number][1], per_rank[0][number][1])
    return per_rank[0]


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.slow
@pytest.mark.parametrize("degree", [2, 3, 4])
@pytest.mark.parametrize(
    ("axis", "names"),
    [("tensor", DENSE + SPARSE), ("sequence", DENSE + SPARSE), ("expert", SPARSE)],
)
def test_each_axis_alone(axis, names, degree):
    compare(names, degree, **degrees(**{axis: degree}))


PAIRS = [(2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 2, 1), (2, 1, 2), (1, 2, 2), (1, 2, 4)]


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_pairs_of_axes_on_four_ranks(pair, placement):
    compare(SPARSE if pair[2] > 1 else DENSE, 4, **degrees(*pair))


def test_expert_parallelism_shards_the_state_of_the_other_parameters(placement):
    def work(rank):
        model, engine = families.start("mixtral", expert_parallel=2)
        families.take_steps(model, engine, until=1)
        (wrapper,) = engine._optimizers.wrappers
        states = (wrapper.state_of(parameter) for parameter in model.parameters())
        return sum(len(each["momentum_buffer"].span) for each in states if each)

    held, whole = ranks.run(work, 2), sum(map(torch.numel, families.build("mixtral").parameters()))
    assert sum(held) == whole and max(held) < 0.7 * whole


@pytest.mark.sweep
def test_expert_parallelism_keeps_parameters_whole_for_an_optimizer_that_needs_it(
    placement, tmp_path
):
    def work(rank, **settings):
        def start():
            make = lambda model: torch.optim.RMSprop(model.parameters(), lr=1e-3, eps=1e-3)  # noqa: E731
            return families.start("mixtral", make, **settings)

        model, engine = start()
        families.take_steps(model, engine, until=1)
        engine.save(folder := tmp_path / str(engine.world_size))
        model, engine = start()
        engine.load(folder)
        return families.take_steps(model, engine, until=2)

    actual = ranks.run(functools.partial(work, expert_parallel=2), 2)[0]
    torch.testing.assert_close(actual, ranks.run(work, 1)[0], rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"stage": 0}, {"stage": 1, "reproducible": False}, {"replicas": 2, "reproducible": False}],
    ids=str,
)
def test_expert_parallelism_in_other_stages_and_with_replicas(placement, settings):
    compare(["qwen2_moe"], 4, expert_parallel=2, **settings)


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.slow
@pytest.mark.parametrize("pair", PAIRS[:3], ids=str)
def test_bit_identical_across_stages_recomputation_and_hosts(pair):
    names = ["qwen2_moe"]
    ((_, first),) = compare(names, 2, **degrees(*pair))
    for size, settings in [(4, {"stage": 0}), (4, {"recompute": True}), ("0101", {"stage": 2})]:
        ((_, weights),) = compare(
            names, size, placement="partitioned", **settings, **degrees(*pair)
        )
        toys.assert_same_tensors(weights, first)
    compare(names, 4, placement="partitioned", stage=1, reproducible=False, **degrees(*pair))


@pytest.mark.parametrize("pair", [(3, 1, 1), (1, 3, 1)], ids=str)
def test_dropout_differs_only_between_slices(pair):
    def work(rank):
        model = families.build("gpt2", attn_pdrop=0.3, resid_pdrop=0.3, embd_pdrop=0.3)
        model.activation_checkpointing_enable()
        return families.take_steps(*families.start(model, **degrees(*pair)))[0]

    assert 0.01 < (ranks.run(work, 3)[0] - expected("gpt2")[0])[:, 0].abs().max() < 0.5


@pytest.mark.medium
@pytest.mark.sweep
def test_a_rank_that_gets_no_token_and_uneven_evaluation(placement):
    def one_expert_only():
        model = families.build("mixtral")
        for layer in model.model.layers:
            layer.mlp.gate.register_forward_hook(lambda _, __, out: (*out[:2], out[2] * 0))
        return model

    def work(rank, **settings):
        model, engine = families.start(one_expert_only(), **settings)
        result = families.take_steps(model, engine)
        with torch.no_grad():
            losses = [model(**b).loss.item() for b in engine.eval_batches(families.DATA[:5], 1)]
        return *result, engine.all_reduce(sum(losses))

    alone = ranks.run(work, 1)[0]
    for pair in ((1, 1, 2), (2, 1, 2)):
        assert_close(ranks.run(functools.partial(work, **degrees(*pair)), 4)[0], alone)


class Attention(nn.Module):
    def __init__(self, heads, head_width):
        super().__init__()
        self.num_heads, self.embed_dim = heads, (width := heads * head_width)
        self.qkv, self.out = nn.Linear(8, 3 * width), nn.Linear(width, 8)

    def forward(self, hidden):
        parts = self.qkv(hidden).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2)
        return self.out(mixed.reshape(*hidden.shape[:2], self.embed_dim))


class CustomModel(nn.Module):
    def __init__(self, heads=4, head_width=3):
        super().__init__()
        torch.manual_seed(0)
        self.embed_dim, self.table = 8, nn.Embedding(101, 8)
        self.attention = Attention(heads, head_width)
        self.gate_up, self.down = nn.Linear(8, 8), nn.Linear(4, 8)
        self.wide, self.narrow, self.head = nn.Linear(8, 10), nn.Linear(10, 8), nn.Linear(8, 101)

    def forward(self, tokens):
        gate, up = self.gate_up(self.attention(self.table(tokens))).chunk(2, -1)
        return self.head(self.narrow(self.wide(self.down(gate.tanh() * up)).softmax(-1)))


PLAN = {
    "table": "embedding_rowwise",
    "attention.qkv": "packed_qkv",
    "attention.out": "rowwise",
    "gate_up": "packed_colwise",
    "down": "rowwise",
    "wide": "colwise_gather_output",
    "narrow": "rowwise_split_input",
    "head": "colwise_gather_output",
}


@pytest.mark.parametrize(
    ("heads", "head_width", "local_heads", "local_vocab"),
    [
        (6, 64, [2, 2, 1, 1], [26, 25, 25, 25]),
        (4, 3, [2, 1, 1], [34, 34, 33]),
        (4, 3, [2, 2], [51, 50]),
    ],
)
def test_a_custom_plan_with_uneven_and_fused_weights(heads, head_width, local_heads, local_vocab):
    def work(rank):
        plain, tokens = CustomModel(heads, head_width), toys.sentences(2)
        model = copy.deepcopy(plain)
        config = shoal.Config(tensor_parallel=len(local_heads), tp_plan=PLAN)
        engine = shoal.Engine(model, torch.optim.SGD(model.parameters(), 1), config)
        own = model.attention.num_heads, model.attention.embed_dim, len(model.head.weight)
        assert own == (local_heads[rank], local_heads[rank] * head_width, local_vocab[rank])
        assert (model.embed_dim, model.table.weight.shape) == (8, (101, 8))
        if len(local_heads) == 2:
            rows = [[0, 1, 4, 5], [2, 3, 6, 7]][rank]
            assert torch.equal(model.gate_up.weight, plain.gate_up.weight[rows])
        with torch.no_grad():
            assert_close(model(tokens), plain(tokens))
        engine.backward(model(tokens).sin().sum()), engine.step()
        plain(tokens).sin().sum().backward(), torch.optim.SGD(plain.parameters(), 1).step()
        engine.close()
        assert_close(model.state_dict(), plain.state_dict())
        assert_close(model(tokens), plain(tokens))

    ranks.run(work, len(local_heads))


def test_a_tied_head_is_replicated_and_a_dropped_engine_leaves_a_usable_model():
    def work(rank):
        plain, tokens = families.build("llama"), toys.sentences(2)
        with torch.device("meta" if rank else "cpu"):
            model = families.build("llama")
        shoal.Engine(model, config=shoal.Config(tensor_parallel=2))
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert model.lm_head.weight.shape == plain.lm_head.weight.shape
        assert len(model.model.layers[0].self_attn.k_proj.weight) == [12, 8][rank]
        for _ in range(2):
            with torch.no_grad():
                assert_close(model(tokens.to(model.device)).logits, plain(tokens).logits)
            engine = shoal.Engine(model)
            assert engine.mesh["data"].size() == 2
            engine.close()

    ranks.run(work, 2)


def test_an_unsupported_model_or_plan_raises_and_changes_nothing():
    def plan(**changes):
        return {"tensor_parallel": 2, "tp_plan": PLAN | changes}

    def with_head_norm():
        (model := CustomModel()).attention.norm = nn.LayerNorm(3)
        return model

    def llama(**options):
        return lambda: families.build("llama", **options)

    cases = [
        (CustomModel, {"tensor_parallel": 3}, "does not divide the 2 ranks.*among 1, 2"),
        (CustomModel, degrees(2, 2), "sequence_parallel is 2, which does not divide the 1 groups"),
        (CustomModel, {"tensor_parallel": 2}, "CustomModel has no plan"),
        (CustomModel, plan(down="diagonal"), "'down' has the style 'diagonal'"),
        (CustomModel, plan(nothing="colwise"), "no such module"),
        (CustomModel, plan(table="colwise"), "'table' is a Embedding"),
        (CustomModel, plan(head="rowwise"), "'head' is \"rowwise\", and no layer before it"),
        (CustomModel, plan(head="colwise"), "'head' is column-parallel, and no"),
        (with_head_norm, plan(), "attention.norm.weight seems to act on heads"),
        (llama(num_key_value_heads=1), degrees(2), "self_attn' has 1 key-value heads"),
        (llama(), {"expert_parallel": 2}, "LlamaForCausalLM has none"),
        (CustomModel, {"sequence_parallel": 2}, "needs a Hugging Face decoder"),
    ]

    def work(rank):
        for build, settings, message in cases:
            model = build()
            before = copy.deepcopy(model.state_dict())
            with pytest.raises(ConfigError, match=message):
                shoal.Engine(model, config=shoal.Config(**settings))
            toys.assert_same_tensors(model.state_dict(), before)

    ranks.run(work, 2)


def test_different_samples_within_a_replica_raise():
    def work(rank):
        model, engine = families.start("llama", **degrees(2))
        own, _ = families.start(CustomModel(), tensor_parallel=2, tp_plan=PLAN)
        for each in (model, own):
            with pytest.raises(MismatchError, match="different inputs"):
                each(toys.sentences(2, seed=rank).to(engine.device))
        engine.backward(model(toys.sentences(2).to(engine.device)).logits.sum() + rank)
        with pytest.raises(MismatchError, match="Ranks 0 and 1 hold parts of one model"):
            engine.step()

    ranks.run(work, 2)


@pytest.mark.sweep
@pytest.mark.parametrize("pair", PAIRS[:3], ids=str)
def test_a_dead_rank_raises_on_every_other_rank(pair, placement):
    def work(rank):
        model, engine = families.start("mixtral", timeout=100, **degrees(*pair))
        families.take_steps(model, engine, until=1)
        rank == 3 and os._exit(9)
        families.take_steps(model, engine)

    for result in ranks.outcomes(work, 4, limit=60)[:3]:
        assert isinstance(result.error, shoal.RankFailure)
        assert "Rank 3" in str(result.error)
