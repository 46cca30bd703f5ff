"""Fused models under an engine."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import shoal
from shoal.compat import hf
from shoal.engine import model_setup
from shoal.kernels import cpu, self_check
from shoal.sharding.grads import weight_products
from tests.support import compiling, families, fused, ranks, recipes, trainers


def train(family, precision="auto", **settings):
    weight_products.LEAST_SIZE = 1024  # Some weights are smaller.
    model, engine = families.start(family, precision=precision, **settings)
    for step in engine.batches(families.DATA, 8, 2, shuffle=False):
        for batch in step:
            engine.backward(model(**batch).loss)
        loss = engine.step().loss
    assert not fused.reasons(engine._fusion) or settings.get("kernels")
    return loss, dict(engine.state_dict())


@pytest.mark.medium
@pytest.mark.parametrize(
    ("family", "precision"), [("llama", "auto"), ("mixtral", "bf16"), ("qwen3+lora", "auto")]
)
def test_bits_depend_on_neither_ranks_nor_stages(family, precision):
    def run(rank):
        stages = [{"placement": "partitioned", "stage": stage} for stage in (1, 3)]
        return [train(family, precision, **each) for each in [{"placement": "shared"}, *stages]]

    first, *others = (result for size in (1, 3) for result in ranks.run(run, size)[0])
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_kernels_torch_leaves_the_model_alone():
    def run(rank):
        model, engine = families.start("llama", kernels="torch")
        assert not any("forward" in vars(each) for each in model.modules())
        with engine.profile() as profile:
            families.take_steps(model, engine, 1)
        assert "Not fused in LlamaForCausalLM: kernels is set to 'torch'." in str(profile)
        return train("llama", kernels="torch"), train("llama")

    families.assert_close(*ranks.run(run, 1)[0])


def test_the_profile_says_what_was_fused_on_any_rank(tmp_path):
    def run(rank):
        model = families.build("llama")
        model.model.norm.register_forward_hook(lambda *_: None)
        model, engine = families.start(model)
        if rank == 1:
            model.model.layers[1].mlp.act_fn.register_forward_hook(lambda *_: None)
        with engine.profile(tmp_path) as profile:
            engine.backward(model(ids := torch.ones(3, 9).long(), labels=ids).loss)
            engine.step()
        engine.close()
        assert not any("forward" in vars(each) for each in model.modules())
        return profile

    profile = ranks.run(run, 2)[0]
    assert profile.fused["model.layers.0.mlp"] == "gated activation"
    assert profile.unfused == {
        "model.norm": "it has hooks",
        "model.layers.1.mlp": "its activation has been replaced, or has hooks",
    }
    for text in (str(profile), (tmp_path / "profile.html").read_text()):
        assert "RMSNorm (4)" in text and "Not fused in model.norm: it has hooks." in text


@pytest.mark.parametrize("stage", [None, 1, 2, 3])
def test_weight_gradients_go_straight_into_the_sum_unless_a_weight_is_used_twice_or_hooked(stage):
    def run(rank):
        weight_products.LEAST_SIZE = 0
        settings = {"placement": "partitioned", "stage": stage} if stage else {}
        model, engine = families.start("llama", **settings)
        batch, seen, counts = torch.utils.data.default_collate(families.DATA[:2]), [], []
        model.model.layers[0].mlp.up_proj.weight.register_hook(seen.append)
        for passes in (1, 2):
            loss = sum(model(**batch).loss for _ in range(passes))
            with fused.Calls() as calls:
                engine.backward(loss)
            counts.append(len(calls.shapes.get("shoal.addmm_", ())))
            engine.step()
        return counts, [each.shape for each in seen]

    assert ranks.run(run, 1) == [([2 * 7 - 1, 0], [(52, 40)] * 2)]


def test_a_failed_engine_leaves_the_model_unfused(tmp_path):
    def run(rank):
        model = families.build("llama")
        with pytest.raises(shoal.ConfigError):
            shoal.Engine(model, init=tmp_path / "missing")
        assert not any("forward" in vars(each) for each in model.modules())

    ranks.run(run, 1)


def test_the_environment_sets_the_default(monkeypatch):
    monkeypatch.setenv("SHOAL_KERNELS", "torch")
    assert (shoal.Config().kernels, shoal.Config(kernels="auto").kernels) == ("torch", "auto")
    monkeypatch.setenv("SHOAL_KERNELS", "off")
    with pytest.raises(shoal.ConfigError, match="SHOAL_KERNELS, must be 'auto' or 'torch'"):
        shoal.Config()


@pytest.mark.medium
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_the_trainer_computes_neither_padding_nor_logits(tmp_path, lora, bf16):
    def run(rank):
        build = partial(fused.build, "llama")
        trainer = trainers.make_trainer(hf, tmp_path, lora, build=build, bf16=bf16, max_steps=1)
        trainer.data_collator = lambda _: fused.batch()
        with fused.Calls() as calls:
            trainer.train()
        assert {x[0] for x, weight, *_ in calls.shapes["shoal.matmul"] if weight[1] == 300} == {26}
        assert calls.shapes["shoal.attention"][0][0][:2] == (1, 38)
        assert trainer.model(**fused.batch()).logits.dtype == torch.float32

    trainers.run(run, 1)


def test_shoal_train_leaves_out_what_follows_the_last_label():
    plain, model, _ = fused.twins("llama")
    batch = {name: fused.batch()[name] for name in ("input_ids", "labels")}
    sequences = batch["input_ids"].where(batch["labels"] >= 0, ~batch["input_ids"]).int().numpy()
    packer = recipes.packer(model, False)
    with fused.Calls() as calls:
        torch.testing.assert_close(packer.mean_loss(sequences), plain(**batch).loss)
    assert calls.shapes["shoal.attention"][0][0][:2] == (1, 38)


def test_no_rank_fuses_if_the_kernels_fail_on_one_gpu():
    def run(rank):
        model, cases = fused.build("llama"), []
        channel, specs = (engine := shoal.Engine(model))._channel, engine._model.specs
        self_check.check = lambda *case: (cases.append(case), rank and "they are broken")[1]
        gpu = SimpleNamespace(config=shoal.Config(), device=torch.device("cuda"), channel=channel)
        with pytest.warns(match="as they are broken") if rank == 0 else nullcontext():
            assert model_setup._agree_on_obstacle(model, gpu, specs) == "they are broken"
        assert cases == [(gpu.device, torch.float32, 8)]

    ranks.run(run, 2)


@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_compiled_models_use_the_kernels(whole):
    def run(rank):
        compiling.prepare()
        plain, model = (families.build("qwen3+lora", num_hidden_layers=3) for _ in range(2))
        model, engine = families.start(model, compile=not whole)
        forward = compiling.whole(model) if whole else model
        batch = torch.utils.data.default_collate(families.DATA[:4]) | {"use_cache": False}
        calls, kernel = [], cpu.rms_norm_backward
        cpu.rms_norm_backward = lambda *args: (calls.append(1), kernel(*args))
        engine.backward(forward(**batch).loss, 1)
        loss, gradient = fused.loss_and_gradient(plain, batch)
        stats = engine.step()
        families.assert_close([stats.loss, stats.grad_norm], [loss.item(), gradient.norm().item()])
        # The first block's input needs no gradient, and the others share a graph.
        assert calls and compiling.graph_count() == (1 if whole else 2)

    ranks.run(run, 1, limit=150)
