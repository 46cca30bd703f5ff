"""Generation with the weights that are being trained."""

import pytest
import torch

import shoal
from tests.support import architectures, families, ranks, toys
from tests.support.families import degrees

PROMPTS = toys.sentences(4, length=5)
MASK = (torch.arange(5) >= torch.arange(4)[:, None] % 3).long()
GREEDY = {"do_sample": False, "max_new_tokens": 6, "pad_token_id": 0}


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("pair", [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 1, 2)], ids=str)
def test_each_replica_gets_the_plain_models_tokens_before_and_after_a_step(pair, placement):
    family = "mixtral" if pair[2] > 1 else "llama"

    def work(rank):
        model, engine = families.start(family, **degrees(*pair))
        plain, replica = families.build(family).eval(), engine.mesh["data"].get_local_rank()
        # Replicas have different prompts and lengths, and the third has none.
        rows = slice(replica, replica + 2 * (replica != 2))
        options = GREEDY | {"max_new_tokens": 2 + 3 * replica}
        for step in (1, 2):
            tokens = engine.generate(PROMPTS[rows], MASK[rows], samples=2, **options)
            if replica != 2:
                wanted = plain.generate(PROMPTS[rows], attention_mask=MASK[rows], **options)
                assert torch.equal(tokens, wanted.repeat_interleave(2, 0))
            assert model.training
            plain.load_state_dict(families.take_steps(model, engine, until=step)[1])

    ranks.run(work, 4)


def test_samples_share_one_prefill_and_the_weights_are_gathered_once():
    def work(rank):
        model, engine = families.start("gpt2", placement="partitioned")
        shapes, timings = [], {}
        collectives = engine._model.placement._levels.shard_group
        model.transformer.wte.register_forward_hook(
            lambda _, given, __: shapes.append(given[0].shape)
        )
        gather, gathers = collectives.all_gather, []
        collectives.all_gather = lambda *given: gathers.append(1) or gather(*given)
        tokens = engine.generate(PROMPTS[:2], samples=3, timings=timings, **GREEDY)
        assert shapes == [(2, 5), *[(6, 1)] * 5] and len(gathers) == 3
        assert torch.equal(tokens[:, :5], PROMPTS[[0, 0, 0, 1, 1, 1]])
        assert torch.equal(tokens[::3], engine.generate(PROMPTS[:2], **GREEDY))
        assert min(timings.values()) > 0 and 2 * timings["total"] >= sum(timings.values())

    ranks.run(work, 2)


def test_a_rank_that_ends_early_blocks_no_other():
    def work(rank):
        _, engine = families.start("qwen2", placement="partitioned")
        free = engine.generate(PROMPTS[:1], **GREEDY)[0].tolist()
        ended = engine.generate(PROMPTS[:1], **GREEDY, eos_token_id=free[5] if rank == 0 else None)
        return ended.shape[1]

    assert ranks.run(work, 2) == [6, 11]


def test_samples_are_alike_within_a_replica_and_differ_between_replicas_and_calls():
    def work(rank):
        _, engine = families.start("llama", **degrees(2))
        torch.manual_seed(rank)
        options = GREEDY | {"do_sample": True, "samples": 4}
        return [engine.generate(PROMPTS[:1], **options).tolist() for _ in range(2)]

    first, partner, other, _ = ranks.run(work, 4)
    assert first == partner != other and first[0] != first[1] and first[0][0] != first[0][1]


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("size", [2, 1, 3])
def test_samples_of_models_with_a_recurrent_state(size, placement):
    def work(rank):
        # RecurrentGemma keeps its state in its modules, and RWKV in a list.
        for kind, shares in {
            "qwen3_5_text": 1,
            "mamba": 1,
            "recurrent_gemma": 0,
            "rwkv": 0,
        }.items():
            model, plain, rows = architectures.build(kind), architectures.build(kind), []
            engine = shoal.Engine(model)
            model.get_input_embeddings().register_forward_hook(
                lambda _, given, __, rows=rows: rows.append(len(given[0]))
            )
            architectures.check_samples(engine, plain)
            assert not shares or rows == [2, 4, 4]

    ranks.run(work, size)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2, "num_return_sequences": 2},
        {"token_type_ids": PROMPTS.flip(0)},
        {"output_hidden_states": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_samples_give_what_repeated_prompts_give(options):
    def work(rank):
        plain, (_, engine) = families.build("gpt2").eval(), families.start("gpt2")
        given = GREEDY | options | {"return_dict_in_generate": True, "output_logits": True}
        output = engine.generate(PROMPTS, MASK, samples=2, **given)
        given |= {"input_ids": PROMPTS, "attention_mask": MASK}
        wanted = plain.generate(
            **{k: v.repeat_interleave(2, 0) if torch.is_tensor(v) else v for k, v in given.items()}
        )
        for part in ("sequences", "logits", "hidden_states"):
            families.assert_close(output.get(part), wanted.get(part))

    ranks.run(work, 1)


def test_a_seed_decides_the_samples_on_any_rank_and_call():
    def work(rank):
        _, engine = families.start("llama")
        options = GREEDY | {"do_sample": True}
        return [engine.generate(PROMPTS, seed=seed, **options).tolist() for seed in (rank, 0, 1)]

    (first, zero, one), (second, *others) = ranks.run(work, 2)
    assert first == zero != one == second and others == [zero, one]
