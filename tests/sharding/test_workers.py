"""DiLoCo and the 1-bit optimizers, against their papers' algorithms."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import shoal
from shoal import DiLoCo
from shoal.optim import OneBitAdam, OneBitLamb
from tests.support import groups, ranks, resuming, toys
from tests.support.toys import adamw

PARTITIONED = {"placement": "partitioned"}


def diloco_in_torch(steps, interval, delay, warmup):
    torch.manual_seed(0)
    outer = toys.Net()
    workers = [copy.deepcopy(outer) for _ in range(2)]
    inner = list(map(adamw, workers))
    nesterov = torch.optim.SGD(outer.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    for step in range(1, steps + 1):
        for number, (model, optimizer) in enumerate(zip(workers, inner, strict=True)):
            share = (number, 2) if step > warmup else ()
            gradients = resuming.gradients(model, step - 1, *share)
            for weight, gradient in zip(model.parameters(), gradients, strict=True):
                weight.grad = gradient
            optimizer.step()
        if (local := step - warmup) <= 0:
            outer.load_state_dict(workers[0].state_dict())
        if not local % interval:
            sent = copy.deepcopy(workers)
        if local >= interval and local % interval == delay:
            for weight, *theirs in zip(*(m.parameters() for m in (outer, *sent)), strict=True):
                weight.grad = (weight - sum(theirs) / 2).detach()
            nesterov.step()
            for now, then in zip(workers, sent, strict=True):
                for own, old, new in zip(
                    *(m.parameters() for m in (now, then, outer)), strict=True
                ):
                    own.data += (new - old).detach()
    return {name: sum(m.state_dict()[name] for m in workers) / 2 for name in outer.state_dict()}


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize(
    ("size", "delay", "settings"),
    [
        (2, 2, {}),
        (4, 0, {"replicas": 2}),
        (4, 1, {"replicas": 2} | PARTITIONED),
        (4, 2, {"replicas": 2, "stage": 0} | PARTITIONED),
    ],
    ids=str,
)
def test_diloco_follows_its_algorithm(size, delay, settings):
    def run(rank):
        diloco = DiLoCo(interval=3, delay=delay, warmup_steps=delay)
        model, engine = resuming.start(adamw, seed=rank, diloco=diloco, **settings)
        worker, member = divmod(rank, size // 2)
        for step in range(10):
            for batch in resuming.micro_batches(step)[worker::2][member :: size // 2]:
                engine.backward(model(batch.to(engine.device)))
            engine.step()
        return dict(engine.state_dict())

    for weights in ranks.run(run, size):
        torch.testing.assert_close(weights, diloco_in_torch(10, 3, delay, delay), atol=5e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "settings"),
    [(2, {}), (4, {"replicas": 2, "precision": "bf16"} | PARTITIONED)],
    ids=str,
)
def test_diloco_resumes_exactly_and_on_other_workers(size, settings, tmp_path):
    settings, folder = (
        settings | {"diloco": DiLoCo(interval=3, delay=2, dtype="int8")},
        tmp_path / "run",
    )
    weights = resuming.assert_resumes_exactly(folder, size, [2, 5, 7], 9, adamw, **settings)
    resumed, loaded = resuming.resumed(folder, 3, 9, adamw, **settings | {"replicas": 3})
    torch.testing.assert_close(resumed, weights, atol=0.03, rtol=0)
    saved = resuming.method_arrays(folder)
    assert {name for name, _ in saved} == {"outer", "momentum", "change", "mean_change", "weights"}
    torch.testing.assert_close(
        *({k: v.mean(0) for k, v in each.items()} for each in (loaded, saved))
    )

    def load_plainly(rank):
        with pytest.warns(match="Config.diloco has gone"):
            engine = resuming.start(adamw)[1]
            engine.load(folder)
        return engine.state_dict()["blocks.0.up.bias"]

    torch.testing.assert_close(
        ranks.run(load_plainly, 1)[0], saved["weights", "blocks.0.up.bias"].mean(0)
    )


def test_a_script_sees_one_model_and_may_set_it(placement):
    def run(rank):
        model, engine = resuming.start(adamw, diloco=DiLoCo(interval=4, delay=1), replicas=2)
        resuming.train(model, engine, 3)
        weight = model.blocks[0].up.weight
        own, mean = weight.detach().cpu().clone(), engine.state_dict()["blocks.0.up.weight"]
        with engine.gathered():
            assert torch.equal(weight.cpu(), mean)
        assert torch.equal(weight.cpu(), own) and not torch.equal(own, mean)
        with engine.gathered(writable=True), torch.no_grad():
            weight += 10 * (rank == 0)
        resuming.train(model, engine, 6)  # The outer step must not take the edit for a change.
        assert (weight.cpu() - mean - 10).abs().max() < 0.1
        mean = engine.state_dict()["blocks.0.up.weight"]
        engine.close()
        assert torch.equal(weight.cpu(), mean)

    ranks.run(run, 4)


@pytest.mark.parametrize("method", ["diloco", "1-bit"])
def test_all_workers_start_from_rank_0s_buffers(method):
    def with_buffer():
        (model := toys.Net()).register_buffer("table", torch.randn(4))
        return model

    def run(rank):
        optimizer = adamw if method == "diloco" else one_bit(OneBitAdam)
        diloco = DiLoCo() if method == "diloco" else None
        return resuming.start(optimizer, with_buffer, seed=rank, diloco=diloco)[0].table.cpu()

    assert torch.equal(*ranks.run(run, 2))


def test_diloco_under_edits_freezing_and_two_optimizers(placement):
    def two(model):
        made[:] = [adamw(model.blocks), adamw(model.embedding)]
        return list(made)

    def train(edit):
        model, engine = resuming.start(two, diloco=DiLoCo(interval=2, delay=0))
        for step in range(6):
            model(resuming.micro_batches(step)[engine.rank].to(engine.device)).backward()
            for optimizer in made:
                optimizer.step()
            model.zero_grad()
            with torch.no_grad():
                edit(model, engine, step)
        return model, engine

    def do_nothing(model, engine, step):
        model.blocks[0].up.weight.clamp_(-100, 100)
        with engine.gathered(writable=True) if step == 3 else nullcontext():
            pass

    def run(rank):
        model, engine = train(lambda *_: None)
        expected = engine.state_dict()
        toys.assert_same_tensors(
            {k: v.cpu() for k, v in model.state_dict().items()}, dict(expected)
        )
        toys.assert_same_tensors(train(do_nothing)[1].state_dict(), expected)
        model, engine = train(lambda model, *_: model.blocks[0].up.weight.clamp_(-0.05, 0.05))
        assert engine.state_dict()["blocks.0.up.weight"].abs().max() <= 0.05
        resuming.train(model, engine, 7)
        model.blocks[1].requires_grad_(False)
        frozen = engine.state_dict()["blocks.1.up.weight"]
        resuming.train(model, engine, 12)
        torch.testing.assert_close(model.blocks[1].up.weight.cpu(), frozen, atol=1e-7, rtol=0)

    made = []
    ranks.run(run, 2)


def test_the_ordinary_loop_on_two_hosts_where_one_runs_out_of_samples():
    def run(rank):
        torch.manual_seed(0)
        with torch.device("meta" if rank else "cpu"):
            model = toys.Net()
        optimizer = adamw(model)
        engine = shoal.Engine(model, optimizer, shoal.Config(diloco=DiLoCo(interval=2), replicas=2))
        for micro_batches in engine.batches(toys.sentences(34), 8, 2):
            for batch in micro_batches:
                model(batch).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return float(norm), engine.step_count, engine.state_dict()["head.weight"].sum().item()

    first, *others = groups.run(run, "0011")
    assert others == [first] * 3 and first[1] == 5


def signs(values, error):
    """The paper's compressor with error feedback, here for each 1,024 elements."""
    wanted = (values + error).flatten()
    parts = [
        part.norm() / part.count_nonzero().clamp(min=1).sqrt() * (2 * (part >= 0) - 1)
        for part in wanted.split(1024)
    ]
    sent = torch.cat(parts).view_as(values)
    error.copy_(wanted.view_as(values) - sent)
    return sent


def one_bit_in_torch(steps, is_lamb, freeze=4, lr=0.01, decay=0.1, beta1=0.9, beta2=0.9):
    torch.manual_seed(0)
    model = toys.Net()
    zeros = {
        name: [torch.zeros_like(p) for p in model.parameters()]
        for name in ["m", "v", "fresh", "0", "1", "server"]
    }
    ratios, factors = {}, {}
    for step in range(steps):
        local = [resuming.gradients(model, step, worker, 2) for worker in range(2)]
        for i, weight in enumerate(each.data for each in model.parameters()):
            m, v, fresh, *errors, server = (each[i] for each in zeros.values())
            gradients, before = [each[i] for each in local], m.clone()
            if step < freeze:
                m.lerp_(sum(gradients) / 2, 1 - beta1)
                fresh.copy_(v.lerp_((sum(gradients) / 2) ** 2, 1 - beta2))
            else:
                sent = [
                    signs(m.lerp(g, 1 - beta1), e) for g, e in zip(gradients, errors, strict=True)
                ]
                m.copy_(signs(sum(sent) / 2, server))
            direction = (m / (v.sqrt() + 1e-4)).clamp(-10, 10)
            update, ratio = direction + decay * weight, 1.0
            if is_lamb and step < freeze:
                ratio = (weight.norm() / update.norm()).clamp(0.01, 10) if weight.any() else 1.0
                ratios[i] = 0.9 * ratios.get(i, 0) + 0.1 * ratio
            elif is_lamb:
                fresh.lerp_(((m - beta1 * before) / (1 - beta1)) ** 2, 1 - beta2)
                factor, last = (
                    ((v.sqrt() + 1e-4) / (fresh.sqrt() + 1e-4)).max(),
                    factors.get(i, 1.0),
                )
                share = (direction.norm() / update.norm()).clamp(max=1)
                factors[i] = (
                    (factor * share + 1 - share).clamp(0.5, 4).clamp(0.9 * last, 1.1 * last)
                )
                ratio = ratios[i] * factors[i]
            weight -= lr * ratio * update
    return dict(model.state_dict())


def one_bit(kind):
    return lambda m: kind(m.parameters(), 0.01, 4, (0.9, 0.9), eps=1e-4, weight_decay=0.1)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "size", "settings"),
    [
        (OneBitLamb, 2, {}),
        (OneBitAdam, 4, {"replicas": 2}),
        (OneBitAdam, 2, PARTITIONED),
        (OneBitLamb, 4, {"replicas": 2} | PARTITIONED),
    ],
)
def test_one_bit_optimizers_follow_their_algorithms(kind, size, settings):
    def run(rank):
        model, engine = resuming.start(one_bit(kind), **settings)
        worker, member = divmod(rank, size // 2)
        for step in range(7):
            for batch in resuming.micro_batches(step)[worker::2][member :: size // 2]:
                engine.backward(model(batch.to(engine.device)))
            engine.step()
        return dict(engine.state_dict())

    first, *others = ranks.run(run, size)
    for other in others:
        toys.assert_same_tensors(other, first)
    for name, expected in one_bit_in_torch(7, kind is OneBitLamb).items():  # A sign may tip.
        assert (first[name] - expected).abs().gt(2e-5).float().mean() < 0.01, name


@pytest.mark.slow
def test_one_bit_errors_resume_exactly_and_on_other_workers(tmp_path):
    folder, optimizer = tmp_path / "run", one_bit(OneBitLamb)
    resuming.assert_resumes_exactly(folder, 2, [3, 6], 8, optimizer, precision="bf16")
    saved, (_, loaded) = (
        resuming.method_arrays(folder),
        resuming.resumed(folder, 3, 8, optimizer, precision="bf16"),
    )
    assert all(values.any() for values in saved.values())
    assert len(loaded["worker_error", "embedding.weight"]) == 3
    torch.testing.assert_close(
        *({k: v.mean(0) for k, v in each.items()} for each in (loaded, saved))
    )


def test_what_had_no_gradient_in_the_warm_up_does_not_explode():
    def run(rank):
        table = nn.Embedding(8, 4)
        start = table.weight.detach().clone()
        engine = shoal.Engine(table, OneBitAdam(table.parameters(), 0.01, freeze_step=2))
        for step in range(6):
            rows = table(torch.tensor([0, 1, 2 + 3 * (step > 2) + rank], device=engine.device))
            engine.backward(rows[0].sum() + 1e-6 * rows[1].sum() + rows[2].sum(), 1.0)
            engine.step()
        return (engine.state_dict()["weight"] - start).abs().max()

    assert ranks.run(run, 2)[0] < 6 * 10 * 0.01


def test_methods_that_cannot_be_combined_say_why():
    host = {"optimizer": "host"}
    for cause, make in {
        "diloco cannot be combined with tensor_parallel": lambda: shoal.Config(
            diloco=DiLoCo(), tensor_parallel=2
        ),
        "quantize cannot be combined with pipeline": lambda: shoal.Config(
            quantize="nf4", pipeline_parallel=2
        ),
        "sequence_chunk cannot be combined with compile": lambda: shoal.Config(
            sequence_chunk=8, compile=True
        ),
        "overlap cannot be combined with replicas": lambda: shoal.Config(
            offload=shoal.Offload(**host, overlap=True), replicas=2
        ),
        "Choose one": lambda: shoal.Offload(**host, overlap=True, zenflow=shoal.ZenFlow()),
        "zenflow updates weights in host memory": lambda: shoal.Offload(zenflow=shoal.ZenFlow()),
        "loco corrects quantised": lambda: shoal.Config(loco=shoal.LoCo()),
        "use stage=3": lambda: shoal.Config(gather_dtype="int8", stage=2),
        "does not work in shared memory": lambda: shoal.Config(
            reduce_dtype="int4", placement="shared"
        ),
        "Set sequence_chunk": lambda: shoal.Config(
            offload=shoal.Offload(activations="disk", folder="x")
        ),
        "below the interval": lambda: DiLoCo(interval=4, delay=4),
        "topk_ratio": lambda: shoal.ZenFlow(topk_ratio=1),
    }.items():
        with pytest.raises(shoal.ConfigError, match=cause):
            make()

    def run(rank):
        with pytest.raises(shoal.ConfigError, match="OneBitAdam cannot be combined with diloco"):
            resuming.start(one_bit(OneBitAdam), diloco=DiLoCo())

    ranks.run(run, 1)
