"""Models and losses that differ from Llama's: each is parallelised correctly, or refused."""

import copy
import warnings

import pytest
import torch
import transformers
from torch import nn

from shoal import ConfigError, ShoalError
from shoal.parallel import chunked_loss
from tests.support import families, fused, ranks
from tests.support.families import assert_close, degrees

BATCH = torch.utils.data.default_collate(families.samples(4))


def compare(model, loss=lambda model: model(**BATCH).loss, **settings):
    plain = copy.deepcopy(model)
    loss(plain).backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    families.sgd(plain).step()
    _, engine = families.start(model, **settings)
    engine.backward(loss(model))
    engine.step()
    assert_close(dict(engine.state_dict()), dict(plain.state_dict()))


def test_a_chunked_loss_has_the_models_own_scaling_and_capping(placement):
    def work(rank):
        chunked_loss.CHUNK = 200
        warnings.filterwarnings("error", ".*loss of its own")
        compare(families.build("granite", logits_scaling=1.015), sequence_parallel=2)
        compare(families.build("cohere"), sequence_parallel=2)
        compare(families.build("gemma2", final_logit_softcapping=1.0), sequence_parallel=2)
        compare(families.build("gpt_oss", num_local_experts=4), sequence_parallel=2)
        tokens = BATCH["input_ids"]
        options = {"input_ids": tokens, "labels": tokens, "ignore_index": int(tokens[0, 3])}
        compare(families.build("llama"), lambda model: model(**options).loss, sequence_parallel=2)

    ranks.run(work, 2, 120)


@pytest.mark.cpu_only
def test_a_split_sequence_takes_the_fused_head_once_and_any_other_in_chunks():
    def work(rank):
        chunked_loss.CHUNK = 200
        compare(families.build("llama"), sequence_parallel=2, kernels="torch")
        model, engine = families.start("llama", sequence_parallel=2)
        with fused.Calls() as calls:
            engine.backward(model(**BATCH).loss)
        return sum(logits[0] for logits, _ in calls.shapes["shoal.cross_entropy_"])

    assert sum(ranks.run(work, 2)) == (BATCH["labels"][:, 1:] != -100).sum()


@pytest.mark.parametrize("whole_count", [False, True])
def test_a_chunked_loss_shows_its_count_of_labels_when_all_counts_are_equal(whole_count):
    def work(rank):
        tokens, plain = BATCH["input_ids"], families.build("llama")
        model, engine = families.start(copy.deepcopy(plain), sequence_parallel=2)
        plain(tokens, labels=tokens).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        families.sgd(plain).step()
        options = {"num_items_in_batch": tokens[:, 1:].numel()} if whole_count else {}
        for ids in next(engine.batches(list(tokens), 4, 2)):
            engine.backward(model(ids, labels=ids, **options).loss)
        assert engine.step().grad_norm == pytest.approx(norm.item(), rel=1e-5)
        assert_close(dict(engine.state_dict()), dict(plain.state_dict()))

    ranks.run(work, 2)


class PenalisedForCausalLM(transformers.LlamaForCausalLM):
    def forward(self, **named):
        output = super().forward(**named)
        output.loss = output.loss + output.logits.logsumexp(-1).square().mean()
        return output


def test_a_custom_loss_is_kept():
    def work(rank):
        smoothed = families.build("llama")
        smoothed.loss_function = lambda logits, labels, **_: nn.functional.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), label_smoothing=0.3
        )
        for model in (smoothed, PenalisedForCausalLM(smoothed.config)):
            with pytest.warns(UserWarning, match="loss of its own"):
                compare(model, sequence_parallel=2)

    ranks.run(work, 2)


def test_a_weight_inside_a_region_gets_its_full_gradient_or_raises(placement):
    def work(rank):
        compare(families.build("llama", hidden_act="prelu"), tensor_parallel=2)
        model, inputs = nn.Sequential(nn.Linear(8, 12), nn.PReLU(), nn.Linear(12, 8)), torch.eye(8)
        plan = {"0": "colwise", "2": "rowwise"}
        listed = plan | {"1": "replicated_with_grad_allreduce"}
        compare(copy.deepcopy(model), lambda m: m(inputs).exp().sum(), **degrees(2), tp_plan=listed)
        _engine = families.start(model, tensor_parallel=2, tp_plan=plan)
        with pytest.raises(ConfigError, match=r"'1\.weight' reaches '2' without"):
            model(inputs)

    ranks.run(work, 2)


def test_attention_that_is_fused_by_head_is_sliced_between_heads():
    ranks.run(lambda rank: compare(families.build("gpt_neox"), tensor_parallel=3), 3)
    in_fours = {"num_attention_heads": 4, "hidden_size": 32, "head_dim": 8, "rotary_dim": 4}
    ranks.run(lambda rank: compare(families.build("codegen", **in_fours), tensor_parallel=2), 2)


def test_dummy_passes_restore_modes_and_work_with_a_router_loss():
    def work(rank, **settings):
        model = families.build("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
        model.model.layers[0].eval()
        _, engine = families.start(model, **settings)
        result = families.take_steps(model, engine)
        model.config.output_router_logits = False
        engine.generate(BATCH["input_ids"][:rank], max_new_tokens=2)
        assert [layer.training for layer in model.model.layers] == [False, True]
        return result

    assert_close(
        ranks.run(lambda rank: work(rank, **degrees(1, 1, 2)), 2)[0], ranks.run(work, 1)[0]
    )


def test_uses_that_would_be_silently_wrong_raise(tmp_path):
    def work(rank):
        (model := families.build("mixtral")).model.layers[0].mlp.experts.norm = nn.LayerNorm(4)
        with pytest.raises(ConfigError, match="modules with weights inside"):
            families.start(model, expert_parallel=2)

        model, engine = families.start("llama", tensor_parallel=2)
        with pytest.raises(ShoalError, match="own clock"):
            engine.generate(BATCH["input_ids"], max_time=0.1)
        model.save_pretrained(tmp_path)  # Rank 0 reads the other slices alone.

        model, engine = families.start("llama", sequence_parallel=2)
        model.config.num_hidden_layers = 1
        with pytest.raises(ShoalError, match="first and last blocks"):
            model(**BATCH)

    ranks.run(work, 2)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(saved.state_dict(), families.build("llama").state_dict())


def test_generation_masks_padding_as_the_plain_model_does():
    def work(rank):
        prompts = BATCH["input_ids"].clone()
        prompts[1, :6] = 0
        options = {"do_sample": False, "max_new_tokens": 6, "pad_token_id": 0}
        reference = families.build("llama").eval().generate(prompts, **options)
        _, engine = families.start("llama")
        assert torch.equal(engine.generate(prompts, samples=2, **options)[::2], reference)

    ranks.run(work, 1)
