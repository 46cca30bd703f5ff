"""Transformers' architectures load, generate and are saved as Transformers itself does it."""

import json
import resource
import warnings
from types import SimpleNamespace

import accelerate
import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import shoal
from shoal.checkpoint.export import live_model
from shoal.hf import pretrained
from shoal.recipes.train.models import build_model
from tests.support import architectures, commands, families, fused, ranks, recipes, small_models
from tests.support.architectures import CAUSAL, TOKENS, logits

load = AutoModelForCausalLM.from_pretrained


def saved(kind, folder, **options):
    architectures.build(kind, **options).save_pretrained(folder / kind)
    return folder / kind


def unloaded(folder, device="meta", auto=AutoModelForCausalLM):
    with torch.device(device):
        return auto.from_config(AutoConfig.from_pretrained(folder))


def stored(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def edit(folder, changes):
    tensors = {
        key: value.clone() for key, value in (stored(folder) | changes).items() if value is not None
    }
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("size", [2, 1, 3])
def test_init_gives_the_logits_of_from_pretrained_and_saves_as_it_came(tmp_path, size, placement):
    folders = [saved(kind, tmp_path) for kind in ("mixtral", "gemma")]

    def work(rank):
        for folder in folders:
            for device in ("meta", "cpu"):
                model, config = unloaded(folder, device), shoal.Config(kernels="torch")
                engine = shoal.Engine(model, config=config, init=folder)
                assert torch.equal(logits(model), logits(load(folder)))
            model.save_pretrained(first := tmp_path / "first", state_dict=engine.state_dict())
            engine.close()
            model.save_pretrained(second := tmp_path / "second")
            for again in (first, second) if rank == 0 else ():  # Only it has written.
                assert_same(stored(again), stored(folder))

    ranks.run(work, size, limit=120)


@pytest.mark.sweep
@pytest.mark.parametrize("degrees", [(2, 1, 1), (1, 1, 3), (2, 1, 2)], ids=str)
def test_a_split_model_reads_experts_that_are_stored_apart(tmp_path, degrees, placement):
    families.build("mixtral").save_pretrained(tmp_path, max_shard_size="20KB")

    def work(rank):
        config = shoal.Config(**families.degrees(*degrees))
        engine = shoal.Engine(model := unloaded(tmp_path), config=config, init=tmp_path)
        assert_same(engine.state_dict(), load(tmp_path).state_dict())
        engine.close()
        assert_same(model.named_buffers(), load(tmp_path).named_buffers())

    ranks.run(work, degrees[0] * degrees[2], limit=120)


@pytest.mark.slow
def test_no_rank_holds_a_whole_converted_model(tmp_path):
    sizes = {"hidden_size": 240, "intermediate_size": 960, "num_hidden_layers": 20}
    size = 4 * (model := families.build("mixtral", **sizes)).num_parameters()
    model.save_pretrained(tmp_path / "large")
    small = saved("mixtral", tmp_path)

    def peak():
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def work(rank):
        config = shoal.Config(placement="partitioned", stage=3)
        shoal.Engine(unloaded(small), config=config, init=small)  # It imports all that is needed.
        model, before = unloaded(tmp_path / "large"), peak()
        shoal.Engine(model, config=config, init=tmp_path / "large")
        return (peak() - before) / size

    assert max(ranks.run(work, 3, limit=120)) < 0.7  # A third is its shard.


@pytest.mark.medium
def test_new_parts_and_wrappers(tmp_path, placement):
    folder = saved("mixtral", tmp_path)

    def work(rank):
        plain = load(folder)
        for device in ("cpu", "meta"):  # The copy of the head must be loaded too.
            config = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
            with warnings.catch_warnings(action="ignore"):
                model = peft.get_peft_model(unloaded(folder, device), config)
            weights = shoal.Engine(model, init=folder).state_dict()
            families.assert_close(logits(model), logits(plain))
            assert all(value.any() for name, value in weights.items() if "lora_A" in name)

        model = unloaded(folder, auto=transformers.AutoModelForSequenceClassification)
        torch.manual_seed(rank)
        model.score = torch.nn.Linear(32, 5)
        head = torch.nn.ModuleDict({"model": unloaded(folder).model, "score": model.score})
        torch.manual_seed(0)
        wanted = torch.nn.ModuleDict({"model": plain.model, "score": torch.nn.Linear(32, 5)})
        for each in (model, head):
            engine = shoal.Engine(each, init=folder)
            assert_same(engine.state_dict(), wanted.state_dict())
            engine.close()

    ranks.run(work, 2, limit=120)


@pytest.mark.medium
def test_no_weight_stays_random_or_wrong_unasked(tmp_path):
    expert = "model.layers.0.block_sparse_moe.experts.{}.{}.weight".format
    norm, head = "model.norm.weight", "lm_head.weight"
    cases = [
        (f"no tensor for '{norm}'.* meant to be new", {norm: None}, {}),
        ("cannot make '.*gate_up_proj'", {expert(1, "w1"): None}, {}),
        (r"down_proj' has shape \(3, ", {expert(3, "w2"): None}, {}),
        ("is quantised", {head: torch.ones(300, 32).to(torch.float8_e4m3fn)}, {}),
        ("are one tensor in the model", {head: torch.ones(300, 32)}, {"tie_word_embeddings": True}),
    ]
    folders = {}
    for number, (words, changes, options) in enumerate(cases):
        folders[words] = saved("mixtral", tmp_path / str(number), **options)
        edit(folders[words], changes)

    def work(rank):
        for words, folder in folders.items():
            with pytest.raises(shoal.ConfigError, match=words):
                shoal.Engine(unloaded(folder, "cpu"), init=folder)
        folder = saved("llama", tmp_path)
        # These adapters were computed from the random weights.
        for options in ({"use_dora": True}, {"init_lora_weights": "pissa"}):
            config = peft.LoraConfig(target_modules=["q_proj"], **options)
            with pytest.raises(shoal.ConfigError, match=r"no tensor for '.*lora_"):
                shoal.Engine(peft.get_peft_model(unloaded(folder, "cpu"), config), init=folder)

    ranks.run(work, 1, limit=120)


def test_the_commands_build_a_model_as_from_pretrained_does(tmp_path):
    untied = saved("llama", tmp_path, tie_word_embeddings=True)
    edit(untied, {"lm_head.weight": torch.randn(300, 32)})
    partly_fp32 = saved("glm4_moe", tmp_path)

    def work(rank):
        for folder in (untied, partly_fp32):
            model = pretrained.causal_model(str(folder), torch.bfloat16, with_weights=False)
            assert pretrained.supports_sharded_load(folder, model)
            shoal.Engine(model, init=folder).close()
            assert_same(model.state_dict(), load(folder, dtype=torch.bfloat16).state_dict())

    ranks.run(work, 1, limit=120)
    edit(untied, {"model.norm.weight": None})
    with pytest.raises(shoal.ConfigError, match=r"no weights for 'model\.norm\.weight'"):
        pretrained.supports_sharded_load(untied, unloaded(untied))


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma2", []),
        ("mamba", ["--lora-rank", 4]),
        ("mixtral", ["--lora-rank", 4]),
    ],
    ids=str,
)
def test_shoal_train_starts_from_the_model_and_saves_what_it_trained(tmp_path, kind, options):
    folder, output, text = saved(kind, tmp_path), tmp_path / "out", "One fish, two fish."
    (tokenizer := small_models.byte_tokenizer()).save_pretrained(folder)
    (data := tmp_path / "data.txt").write_text(text)
    tokens = torch.tensor([[*tokenizer(text)["input_ids"], tokenizer.eos_token_id]])
    given = ["--model", folder, "--data", data, "--eval-data", data, "--output", output]
    sizes = ["--seq-len", 32, "--steps", 3, "--lr", 0.01, "--precision", "fp32", "-n", 2]
    recipes.train(*given, *sizes, *options)

    first, *_, last = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    before, after = (load(each)(input_ids=tokens, labels=tokens).loss for each in (folder, output))
    assert before.item() == pytest.approx(first["initial_eval_loss"], rel=1e-4)
    assert after.item() == pytest.approx(last["eval_loss"], rel=1e-4) and after < before


@pytest.mark.exhaustive
@pytest.mark.slow
def test_shoal_generate_on_gemma(tmp_path):
    folder = saved("gemma3_text", tmp_path, vocab_size=257)
    (tokenizer := small_models.byte_tokenizer()).save_pretrained(folder)
    tokens = load(folder).generate(
        tokenizer("fish", return_tensors="pt").input_ids, max_new_tokens=6
    )
    result = commands.shoal("generate", "--model", folder, "--max-new-tokens", 6, "fish")
    assert result.stdout == tokenizer.decode(tokens[0, 4:]) + "\n", result.stderr


# Transformers cannot train these by itself: the first with labels, the second with frozen inputs.
UNTRAINABLE = {"git", "reformer"}


def check_packing(model):
    """Whether the model can pack or not, each sequence gets the logits that it has alone."""
    packer = recipes.packer(model.eval(), True)
    sequences = [TOKENS[0, :5], TOKENS[1], TOKENS[0, 2:]]
    with torch.no_grad():
        alone = [model(input_ids=each[None], use_cache=False).logits[0, :-1] for each in sequences]
        together = packer.logits([each.int().numpy() for each in sequences])
        loss = packer.mean_loss([each.int().numpy() for each in sequences])
    torch.testing.assert_close(together, torch.cat(alone), rtol=1e-3, atol=1e-3)
    targets = torch.cat([each[1:] for each in sequences])
    expected = torch.nn.functional.cross_entropy(torch.cat(alone), targets)
    torch.testing.assert_close(loss, expected, rtol=0.02, atol=0)  # A router may add to it.
    model.train()


def check_architecture(kind, folder):
    """Whether Transformers can build it tiny. If so, it is treated as by `shoal train`."""
    try:
        logits(plain := load(source := saved(kind, folder)))
    except Exception:
        return False
    fusion = fused.fuse(plain)  # So that both round alike. tests/hf/fusion/ compares the two.
    wanted = logits(plain)
    fusion.revert()
    recipe = {"precision": "fp32", "activation_checkpointing": False, "lora_rank": 4}
    recipe |= {"from_scratch": False, "is_quantised": False}
    recipe = SimpleNamespace(model=str(source), objective="sft", **recipe)
    model = build_model(recipe, with_weights=True)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
    engine = shoal.Engine(model, optimizer, init=source)
    torch.testing.assert_close(logits(model), wanted)
    architectures.check_samples(engine, plain)
    if kind not in UNTRAINABLE:
        check_packing(model)
        engine.backward(model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss)
        engine.step()
        trained = logits(model)
        assert not torch.allclose(trained, wanted)
        (result := source / "result").mkdir()
        live_model.export(model, result)
        torch.testing.assert_close(logits(load(result)), trained, rtol=1e-3, atol=1e-3)
        assert len(stored(result)) == len(stored(source))
    engine.close()
    return True


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("part", range(4))
@pytest.mark.sweep
def test_every_causal_language_model(tmp_path, part):
    def work(rank):
        warnings.simplefilter("ignore")
        huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some models look for kernels there.
        faults, built = {}, 0
        for kind in CAUSAL[part::4]:
            try:
                built += check_architecture(kind, tmp_path)
            except Exception as error:
                faults[kind] = repr(error)[:300]
        return faults, built

    ((faults, built),) = ranks.run(work, 1, limit=550)
    assert not faults and built > 0.85 * len(CAUSAL) / 4


def test_a_tie_that_building_on_meta_has_broken_is_named(tmp_path):
    (whole := small_models.llama()).save_pretrained(tmp_path)

    def work(rank):
        with accelerate.init_empty_weights():
            model = small_models.llama()
        with pytest.raises(shoal.ConfigError, match=r"ties 'lm_head.weight'.*tie_weights\(\)"):
            shoal.Engine(model, init=tmp_path)
        model.tie_weights()
        return shoal.Engine(model, init=tmp_path).state_dict()

    assert_same(ranks.run(work, 1)[0], whole.state_dict())
