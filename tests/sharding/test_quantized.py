"""Frozen weights in int8 and NF4, with LoRA on top."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn

import shoal
from shoal.checkpoint.export.exporter import export
from shoal.hf.quantized import QuantizedLayer
from shoal.kernels.quantized import Quantization
from tests.support import families, ranks, small_models, toys

KINDS = pytest.mark.parametrize("kind", ["nf4", "int8"])


def through_bitsandbytes(weight, kind):
    """The values that its own layers compute with."""
    from bitsandbytes import functional

    if kind == "nf4":
        packed = functional.quantize_4bit(weight, compress_statistics=True, quant_type="nf4")
        return functional.dequantize_4bit(*packed).view_as(weight)
    codes, scales, _ = functional.int8_vectorwise_quant(weight.half())
    return functional.int8_vectorwise_dequant(codes, scales).to(weight.dtype)


def with_rounded_weights(model, kind):
    for name, layer in model.named_modules():
        if name.endswith("base_layer"):
            form = Quantization(kind, tuple(layer.weight.shape), layer.weight.dtype)
            layer.weight.data = form.unpack(form.pack(layer.weight))
    return model


def adapters(state):
    return {name: values for name, values in state.items() if "lora_" in name}


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("shape", [(96, 256), (300, 128), (5, 14)], ids=str)
def test_the_values_are_those_of_bitsandbytes(kind, shape, monkeypatch):
    monkeypatch.setattr("shoal.kernels.quantized._WINDOW", 4096)
    torch.manual_seed(0)
    weight, form = torch.randn(shape).half().float(), Quantization(kind, shape, torch.float32)
    packed, expected = form.pack(weight), through_bitsandbytes(weight, kind)
    assert packed.shape == (form.size,)
    # Its int8 divides in fp16, which tips a few codes.
    assert (form.unpack(packed) - expected).abs().gt(1e-6).float().mean() <= 0.03 * (kind == "int8")


@KINDS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(300, 130), (5, 14)], ids=str)
def test_the_kernel_has_the_bits_of_the_formula(kind, dtype, shape, monkeypatch):
    form = Quantization(kind, shape, dtype)
    packed = form.pack(torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype))
    actual = form.unpack(packed)
    monkeypatch.setattr("shoal.kernels.quantized._suits_kernel", lambda _: False)
    assert torch.equal(actual, form.unpack(packed))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "kind", "size", "settings"),
    [
        ("llama", "int8", 2, {"placement": "partitioned"}),
        ("llama", "nf4", 3, {}),
        ("qwen2", "nf4", 2, {"placement": "partitioned", "kernels": "torch"}),
        ("gpt2", "int8", 2, {"placement": "partitioned", "stage": 1}),
        ("gpt2", "int8", 1, {"kernels": "torch"}),
        ("llama", "int8", 2, {"sequence_parallel": 2, "sequence_chunk": 3}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_training_matches_peft_on_the_same_weights(family, kind, size, settings, monkeypatch):
    model = families.build(f"{family}+lora")

    def train(rank):
        toys.shrink_thresholds()
        return families.take_steps(*families.start(model, quantize=kind, **settings))

    figures, state = ranks.run(train, size)[0]
    monkeypatch.setattr(families, "build", lambda _: with_rounded_weights(model, kind))
    expected_figures, expected = families.train_with_torch(family)
    families.assert_close((figures, adapters(state)), (expected_figures, adapters(expected)))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_backward_keeps_no_dequantised_weight(kernels):
    def run(rank):
        model, _engine = families.start("llama+lora", quantize="int8", kernels=kernels)
        shapes, batch = set(), toys.sentences(1)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: shapes.add(t.shape) or t, lambda t: t
        ):
            model(input_ids=batch, labels=batch)
        return {tuple(sorted(shape)) for shape in shapes}

    assert not ranks.run(run, 1)[0] & {(40, 52), (40, 40), (20, 40)}


@pytest.mark.sweep(ci_stride=2)
@pytest.mark.slow
@KINDS
def test_from_files_to_checkpoint_generation_and_export(kind, tmp_path):
    base, prompt = families.build("llama"), toys.sentences(2, 4)
    base.save_pretrained(tmp_path / "base")
    options = {"max_new_tokens": 20, "do_sample": False, "pad_token_id": 0}

    def start(**settings):
        torch.manual_seed(0)
        with torch.device("meta"):
            model = small_models.with_lora(transformers.LlamaForCausalLM(base.config))
        config = shoal.Config(clip_norm=1.0, **settings)
        return model, shoal.Engine(model, families.sgd(model), config, init=tmp_path / "base")

    def first(rank):
        model, engine = start(quantize=kind, placement="partitioned")
        families.take_steps(model, engine, until=2)
        engine.save(tmp_path / "run")
        tokens = engine.generate(prompt, **options)
        with torch.no_grad():
            logits = model(prompt).logits
        return tokens, logits, families.take_steps(model, engine)[1]

    def second(rank):
        model, engine = start(quantize=kind)
        engine.load(tmp_path / "run")
        return families.take_steps(model, engine)[1]

    def dense_and_back(rank):
        model, engine = start()
        engine.load(tmp_path / "run", weights_only=True)
        engine.save(tmp_path / "dense")
        other, quantized = start(quantize=kind)
        quantized.load(tmp_path / "dense", weights_only=True)
        with torch.no_grad():
            return model(prompt).logits, other(prompt).logits

    tokens, logits, weights = ranks.run(first, 2)[0]
    toys.assert_same_tensors(ranks.run(second, 3)[0], weights)
    dense, again = ranks.run(dense_and_back, 2)[0]
    families.assert_close(dense, logits)
    torch.testing.assert_close(again, logits, atol=0.02, rtol=0)
    with pytest.warns(match="no tokenizer"):
        export(tmp_path / "run", tmp_path / "out", None, None, as_dcp=False)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    families.assert_close(exported(prompt).logits, logits)
    assert torch.equal(
        exported.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[:, :8],
        tokens[:, :8],
    )


def test_after_close_the_model_runs_copies_and_merges():
    def run(rank):
        model, engine = families.start("llama+lora", quantize="int8", placement="partitioned")
        with pytest.raises(shoal.ShoalError, match="close"):
            shoal.dequantize(model)
        expected = model(batch := toys.sentences(2)).logits
        engine.close()
        for each in (
            model,
            copy.deepcopy(model),
            pickle.loads(pickle.dumps(model.base_model.model)),
        ):
            families.assert_close(each(batch).logits, expected)
        with pytest.raises(shoal.ConfigError, match="quantised to int8 already"):
            families.start(model, quantize="nf4")
        shoal.dequantize(model)
        assert not any(isinstance(each, QuantizedLayer) for each in model.modules())
        families.assert_close(model.merge_and_unload()(batch).logits, expected)

    ranks.run(run, 2)


@pytest.mark.medium
def test_a_quantised_weight_cannot_be_trained(placement):
    def run(rank):
        with pytest.raises(shoal.ConfigError, match=r"trained or tied.*freeze them"):
            families.start("llama", quantize="int8")
        dora = peft.get_peft_model(families.build("llama"), peft.LoraConfig(use_dora=True))
        with pytest.raises(shoal.ConfigError, match="DoRA"):
            families.start(dora, quantize="int8")
        model, _engine = families.start("llama+lora", quantize="int8")
        weight = model.get_submodule("model.model.layers.0.mlp.up_proj.base_layer").weight
        for unfreeze in (weight.requires_grad_, lambda: setattr(weight, "requires_grad", True)):
            with pytest.raises(shoal.ShoalError, match="quantised, so it cannot be trained"):
                unfreeze()

    ranks.run(run, 2)


def test_a_failed_start_leaves_the_layers_as_they_were(tmp_path):
    def run(rank):
        model = families.build("llama+lora")
        with pytest.raises(shoal.ConfigError, match="safetensors"):
            shoal.Engine(model, None, shoal.Config(quantize="int8"), init=tmp_path)
        assert {type(each) for each in model.parameters()} == {nn.Parameter}
        assert model(toys.sentences(1)).logits.isfinite().all()

    ranks.run(run, 1)
