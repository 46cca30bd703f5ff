"""Initial weights, state dicts, and the model after its engine is closed."""

import copy
import gc
import io
import sys
from functools import partial

import psutil
import pytest
import safetensors.torch
import torch
from torch import nn

import shoal
from tests.support import ranks, small_models, toys
from tests.support.toys import Net

pytestmark = pytest.mark.usefixtures("placement")


def on_meta(make):
    with torch.device("meta"):
        return make()


def logits(model):
    return model.eval()(input_ids=toys.sentences(2)).logits.detach()


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("make", [small_models.llama, small_models.gpt2])
@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_init_from_a_hugging_face_folder(tmp_path, make, shard_size):
    saved = make()
    saved.save_pretrained(tmp_path, max_shard_size=shard_size)

    def load(rank):
        model = on_meta(make)
        engine = shoal.Engine(model, toys.adamw(model), init=tmp_path)
        assert model.lm_head.weight is model.get_input_embeddings().weight
        before = logits(model)
        engine.backward(model(input_ids=toys.sentences(2), labels=toys.sentences(2)).loss)
        engine.step()
        assert not torch.equal(logits(model), before)
        return before

    for loaded in ranks.run(load, 3):
        torch.testing.assert_close(loaded, logits(saved))


@pytest.mark.medium
def test_init_under_lora_and_from_a_base_model(tmp_path):
    saved = small_models.llama()
    saved.model.save_pretrained(tmp_path)

    def load(rank):
        import peft

        model = peft.get_peft_model(
            small_models.llama(), peft.LoraConfig(target_modules=["q_proj"])
        )
        shoal.Engine(model, toys.adamw(model), init=str(tmp_path / "model.safetensors"))
        return logits(model)

    torch.testing.assert_close(ranks.run(load, 2)[1], logits(saved))


def normed():
    return nn.Sequential(nn.Linear(40, 50), nn.BatchNorm1d(50))


def reset(module):
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()


def test_init_from_a_function_depends_only_on_the_seed():
    def build(rank, seed=0):
        torch.manual_seed(rank + 100)
        model, state = on_meta(normed), torch.get_rng_state()
        model[0].weight.marked = True
        engine = shoal.Engine(model, toys.sgd(model), shoal.Config(seed=seed), init=reset)
        assert torch.equal(torch.get_rng_state(), state) and model[0].weight.marked
        assert model[1].running_var.eq(1).all()
        return engine.state_dict()

    torch.manual_seed(0)
    expected = normed().state_dict()
    toys.assert_same_tensors(ranks.run(build, 1)[0], expected)
    toys.assert_same_tensors(ranks.run(build, 3)[2], expected)
    assert not torch.equal(
        ranks.run(partial(build, seed=1), 1)[0]["0.weight"], expected["0.weight"]
    )


def test_rank_zero_supplies_weights_and_buffers_to_meta_models():
    def build(rank):
        model = on_meta(normed) if rank else normed()
        if rank == 0:
            model(torch.randn(4, 40))
        original = copy.deepcopy(model.state_dict())
        engine = shoal.Engine(model)
        return original if rank == 0 else copy.deepcopy(model.state_dict()), engine.state_dict()

    (original, _), (received, gathered) = ranks.run(build, 2)
    toys.assert_same_tensors(received, original)
    toys.assert_same_tensors(gathered, original)


def write(folder, changes=None, name="model.safetensors"):
    tensors = {**normed().state_dict(), **(changes or {})}
    safetensors.torch.save_file({k: v for k, v in tensors.items() if v is not None}, folder / name)
    return folder


def truncated(folder):
    file = write(folder) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    return file


BAD_INITS = {
    "Pass init": lambda folder: None,
    "does not exist": lambda folder: folder / "nowhere",
    "has no .safetensors file": lambda folder: folder,
    "not a readable safetensors file": truncated,
    "no tensor for '0.bias'": lambda folder: write(folder, {"0.bias": None}),
    "no tensor for '1.running_var'": lambda folder: write(folder, {"1.running_var": None}),
    r"'0.bias' has shape \(3,\)": lambda folder: write(folder, {"0.bias": torch.ones(3)}),
    "is in both": lambda folder: write(write(folder, name="a.safetensors"), name="b.safetensors"),
    "'[01].weight', '[01].bias'.* got no values": lambda folder: lambda module: None,
}


@pytest.mark.parametrize("words", BAD_INITS)
def test_bad_init(tmp_path, words):
    init = BAD_INITS[words](tmp_path)

    def build(rank):
        with pytest.raises(shoal.ConfigError, match=words):
            shoal.Engine(on_meta(normed), init=init)

    ranks.run(build, 2)


def test_rebuilding_a_buffer_leaves_real_values_alone():
    def build(rank):
        model = normed()
        model[1].weight.data.fill_(3), model[1].running_mean.fill_(2)
        model[1].running_var = model[1].running_var.to("meta")
        state = shoal.Engine(model).state_dict()
        return [state[f"1.{name}"].mean() for name in ("weight", "running_mean", "running_var")]

    assert ranks.run(build, 2)[1] == [3, 2, 1]


def test_init_of_a_recurrent_layer_needs_no_transformers(tmp_path):
    plain, inputs = nn.LSTM(3, 4), torch.randn(5, 3)
    safetensors.torch.save_file(plain.state_dict(), tmp_path / "model.safetensors")

    def load(rank):
        sys.modules.update({name: None for name in sys.modules if name.startswith("transformers")})
        shoal.Engine(model := on_meta(lambda: nn.LSTM(3, 4)), init=tmp_path).close()
        return copy.deepcopy(model).cpu()(inputs)[0].detach()

    torch.testing.assert_close(ranks.run(load, 2)[1], plain(inputs)[0])


def test_a_buffer_that_nothing_can_rebuild_is_named(tmp_path):
    def model():
        outer = nn.ModuleDict({"inner": normed()})
        outer.register_buffer("frequencies", torch.arange(4.0), persistent=False)
        return outer

    safetensors.torch.save_file(model().state_dict(), tmp_path / "weights.safetensors")
    (error,) = ranks.errors(lambda rank: shoal.Engine(on_meta(model), init=tmp_path), 1)
    assert "'frequencies' came from the meta device" in str(error)


@pytest.mark.medium
def test_loading_takes_one_copy_on_any_number_of_ranks(tmp_path, placement):
    def model():
        return nn.Sequential(*(nn.Linear(1024, 2048, bias=False) for _ in range(24)))

    size = 24 * 1024 * 2048 * 4
    safetensors.torch.save_file(model().state_dict(), tmp_path / "model.safetensors")

    def load(rank):
        warm, process = shoal.Engine(nn.Linear(1, 1)), psutil.Process()
        before = process.memory_full_info()
        shared = on_meta(model)
        engine = shoal.Engine(shared, init=tmp_path)
        if placement == "shared":  # So that every page is mapped.
            sum(parameter.sum() for parameter in shared.parameters())
        warm.barrier()
        grown = process.memory_full_info().pss - before.pss
        return engine.all_reduce(grown)

    assert 0.9 * size < ranks.run(load, 4)[0] < 1.4 * size


def test_state_dict_is_a_copy_and_parameters_save_alone(tmp_path):
    def save(rank):
        model, engine = toys.start()
        state = engine.state_dict()
        snapshot = copy.deepcopy(state)
        toys.take_step(model, engine)
        toys.assert_same_tensors(state, snapshot)
        assert state["head.weight"] is state["embedding.weight"]
        torch.save(model.blocks[0].up.bias, buffer := io.BytesIO())
        assert buffer.tell() < 4000
        safetensors.torch.save_file(model.blocks.state_dict(), tmp_path / str(rank))
        clone = copy.deepcopy(model)
        clone(toys.sentences(2)).backward()
        assert clone.head.weight.grad.norm() > 0

    ranks.run(save, 2)


@pytest.mark.parametrize("how", ["close", "drop"])
def test_afterwards_the_model_is_an_ordinary_one(how, placement):
    def train(rank):
        _, other = toys.start()
        model, engine = toys.start()
        toys.take_step(model, engine)
        clone = Net()
        clone.load_state_dict(engine.state_dict())
        if how == "close":
            engine.close()
            engine.close()
            with pytest.raises(shoal.ShoalError, match="closed"):
                engine.step()
        else:
            del engine
            gc.collect()
            if placement == "partitioned":  # It stays sharded, until another engine takes it.
                assert model(toys.sentences(2)) == clone(toys.sentences(2))
                shoal.Engine(model).close()
        for each in (model, clone):
            each(toys.sentences(2, seed=rank)).backward()
            toys.sgd(each).step()
        other.barrier()
        toys.assert_same_tensors(model.state_dict(), clone.state_dict())
        return toys.take_step(model, shoal.Engine(model, toys.sgd(model)))

    assert ranks.run(train, 2)[0].grad_norm > 0
