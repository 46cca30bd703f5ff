"""The engine's other calls on a pipeline: initial weights, checkpoints, evaluation, generation."""

import functools
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shoal
from shoal.sharding.params import sharded_init
from shoal.sharding.params.initial_weights import InitialWeights
from tests.support import architectures, compiling, families, ranks, toys
from tests.support.pipelines import Case, Stack, assert_close, assert_identical, family

LLAMA = family("llama", toys.adamw, tie_word_embeddings=False)


def held_by(model):
    return {name for name, parameter in model.named_parameters() if parameter.numel()}


def test_a_rank_reads_and_holds_only_its_stage(tmp_path):
    save_file((expected := LLAMA.build()).state_dict(), tmp_path / "model.safetensors")

    def work(rank):
        read, original = [], InitialWeights.read
        InitialWeights.read = lambda *args: read.append(x := original(*args)) or x
        with torch.device("meta"):
            model = type(expected)(expected.config)
        config = shoal.Config(pipeline_parallel=2, pipeline_split=["model.layers.3"])
        engine = shoal.Engine(model, None, config, init=tmp_path)
        assert sum(map(torch.numel, read)) == sum(map(torch.numel, model.parameters()))
        toys.assert_same_tensors(engine.state_dict(), expected.state_dict())
        return held_by(model)

    first, last = ranks.run(work, 2)
    is_last = lambda name: name.startswith(("model.layers.3", "model.norm", "lm_head"))  # noqa: E731
    assert last == set(filter(is_last, held_by(expected))) == held_by(expected) - first


def test_an_init_function_gives_the_unsplit_values_a_block_at_a_time():
    def work(rank, **settings):
        most, unshard = [0], sharded_init.ShardedInit.unshard

        def counting(self, parameter):
            values = unshard(self, parameter)
            most.append(len(self._full))
            return values

        def init(module):
            for parameter in module.parameters(recurse=False):
                nn.init.normal_(parameter)

        sharded_init.ShardedInit.unshard = counting
        with torch.device("meta"):
            model = Stack()
        state = shoal.Engine(model, None, shoal.Config(**settings), init=init).state_dict()
        return dict(state), max(most)

    (expected, _), *_ = ranks.run(work, 1)
    for actual, most in ranks.run(functools.partial(work, pipeline_parallel=2), 4):
        toys.assert_same_tensors(actual, expected)
        assert 0 < most <= 3


@pytest.mark.medium
@pytest.mark.parametrize("case", [LLAMA, Case(Stack)], ids=["llama", "scalars"])
def test_checkpoints_move_between_degrees(case, tmp_path):
    def resume(size, until, **settings):
        def work(rank):
            model, engine = case.start(**settings)
            engine.load(tmp_path)
            _, weights = case.take_steps(model, engine, until)
            engine.save(tmp_path)
            return weights

        return ranks.run(work, size)[-1]

    resume(3, 1, pipeline_parallel=3, placement="partitioned")
    resume(1, 2)
    actual = resume(2, 3, pipeline_parallel=2, pipeline_schedule="interleaved")
    toys.assert_same_tensors(actual, ranks.run(lambda _: case.with_shoal(), 1)[0][1])


def muon(model):
    matrices = [p for p in model.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if p.ndim != 2]
    return [torch.optim.Muon(matrices, 0.01), torch.optim.RMSprop(others, 0.01)]


@pytest.mark.medium
def test_tied_weights_and_whole_parameters_resume_on_other_degrees(tmp_path):
    case = family("llama", muon)

    def work(rank, until, **settings):
        model, engine = case.start(**settings)
        engine.load(folder := tmp_path / str(bool(settings)))
        result = case.take_steps(model, engine, until)
        engine.save(folder)
        return result[1]

    ranks.run(functools.partial(work, until=1, pipeline_parallel=2), 4)
    actual = ranks.run(functools.partial(work, until=2, pipeline_parallel=3), 3)[0]
    expected = ranks.run(functools.partial(work, until=2), 1)[0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)  # Muon computes in bf16.


@pytest.mark.medium
def test_evaluation_and_generation(placement):
    case, plain = family("mistral"), family("mistral").build().eval()
    batches = list(torch.utils.data.DataLoader(case.data[:6], 2))

    def work(rank):
        toys.shrink_thresholds()
        model, engine = case.start(pipeline_parallel=2)
        model.eval()
        ours = batches[engine.mesh["data"].get_local_rank() :: 2]
        with torch.no_grad():
            measure = lambda model, batch: {"top": model(**batch).logits.argmax(-1), "n": 2}  # noqa: E731
            results = engine.forward_backward(ours, functools.partial(measure, model))
            assert_close(results, [measure(plain, batch) for batch in ours])
        assert engine.all_reduce(sum(each["n"] for each in results)) == 6
        for batch in ours:
            actual, expected = (m(**batch, output_hidden_states=True) for m in (model, plain))
            for name in ("loss", "logits", "hidden_states"):
                assert_close(actual[name], expected[name], name)
        architectures.check_samples(engine, plain)
        options = {"max_new_tokens": 3 + rank % 2, "num_beams": 2, "pad_token_id": 0}
        with torch.inference_mode():
            assert_close(*(m.generate(architectures.TOKENS, **options) for m in (model, plain)))
        engine.barrier()

    ranks.run(work, 4)


def test_an_evaluation_holds_few_of_its_micro_batches():
    def work(rank):
        (model, engine), held = Case(Stack).start(pipeline_parallel=2), weakref.WeakSet()

        def read(count):
            for at in range(count):
                held.add(batch := torch.full((1, 16), at / 10))
                assert len(held) <= 33
                yield batch

        count = 64 if engine.mesh["data"].get_local_rank() else 70
        with torch.no_grad():
            results = engine.forward_backward(read(count), model)
            assert_close(results, list(map(Case(Stack).build(), read(count))))

    ranks.run(work, 4)


def test_the_ordinary_calls_around_forward_backward(placement):
    """Clipping, the optimizer's own step and state, edits, and the full model afterwards."""
    case = Case(Stack)

    def train(model, optimizer, backward):
        for start in (0, 10):
            backward(list(torch.utils.data.DataLoader(case.data[start : start + 10], 2)))
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step(), optimizer.zero_grad()
        return norm, optimizer.state_dict()["state"], dict(model.state_dict())

    def work(rank):
        plain, model = case.build(), case.build()
        loss = lambda model, batch: case.loss(model, batch)["loss"]  # noqa: E731
        mean = lambda batches: (sum(loss(plain, each) for each in batches) / 5).backward()  # noqa: E731
        expected = train(plain, families.sgd(plain), mean)
        engine = shoal.Engine(model, sgd := families.sgd(model), shoal.Config(pipeline_parallel=2))

        def in_two_calls(batches):
            for part in (batches[:2], batches[2:]):
                losses = engine.forward_backward(part, functools.partial(loss, model))
                assert len(losses) == len(part) and not losses[0].requires_grad

        assert_close(train(model, sgd, in_two_calls), expected)
        with engine.gathered(writable=True), torch.no_grad():
            model.last.bias.fill_(rank + 2), plain.last.bias.fill_(2)
        engine.close()
        assert_close(model(x := case.data[0]["x"]), plain(x))

    ranks.run(work, 2)


@pytest.mark.slow
def test_compiled_blocks_have_the_bits_of_the_unsplit_run():
    def work(rank, **settings):
        compiling.prepare()
        return Case(Stack).with_shoal(compile=True, **settings)

    split = ranks.run(functools.partial(work, pipeline_parallel=2), 2, 240)[0]
    assert_identical(split, ranks.run(work, 1, 240)[0])


def test_the_loss_function_may_return_the_models_output():
    def work(rank, **settings):
        case = family("llama", use_cache=False)
        model, engine = case.start(**settings)
        with torch.no_grad():
            batches = engine.eval_batches(case.data[:4], 2)
            return [each.logits for each in engine.forward_backward(batches, lambda b: model(**b))]

    split = ranks.run(functools.partial(work, pipeline_parallel=2), 2)[0]
    torch.testing.assert_close(split, ranks.run(work, 1)[0])
