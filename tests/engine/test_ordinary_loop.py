"""Torch's own calls under an engine, against DDP and against one process."""

import copy
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shoal
from tests.support import loops, ranks, toys
from tests.support.toys import Net

pytestmark = pytest.mark.usefixtures("placement")
OPTIMIZERS = {
    "adamw": toys.adamw,
    "sgd": toys.sgd,
    "rmsprop": lambda model: torch.optim.RMSprop(model.parameters(), 0.001, eps=1e-2, momentum=0.5),
}


def under_engine(model, optimizer, **settings):
    return model, shoal.Engine(model, optimizer, shoal.Config(**settings))


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=3)
@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("stage", "optimizer"),
    [(3, "adamw"), pytest.param(1, "rmsprop", marks=pytest.mark.slow)]
    + [pytest.param(stage, "sgd", marks=pytest.mark.slow) for stage in (0, 2)],
)
def test_every_loop_means_what_it_does_under_ddp(stage, optimizer, placement):
    if placement == "shared" and optimizer == "sgd" and stage:
        pytest.skip("the shared placement has no stages")

    def train(rank):
        dist.init_process_group("gloo")
        loops.assert_like_ddp(
            partial(under_engine, stage=stage), loops.LOOPS, OPTIMIZERS[optimizer]
        )

    ranks.run(train, 2, limit=120)


def test_it_has_the_bits_of_the_engines_own_calls():
    def train(rank, precision, is_ordinary):
        torch.manual_seed(0)
        optimizer = toys.adamw(model := Net())
        config = shoal.Config(precision=precision, clip_norm=None if is_ordinary else 0.05)
        engine = shoal.Engine(model, optimizer, config)
        for step in range(3):
            loss = model(toys.sentences(2, seed=10 * step + rank).to(engine.device))
            if is_ordinary:
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                optimizer.step()
                optimizer.zero_grad()
            else:
                engine.backward(loss, 1.0)
                engine.step()
        return engine.state_dict()

    def compare(rank):
        for precision in ("auto", "bf16", "fp16"):
            toys.assert_same_tensors(train(rank, precision, True), train(rank, precision, False))

    ranks.run(compare, 2)


def in_one_process_and_on_two_ranks(build, train, tolerance=1e-5, **settings):
    """`train(model, optimizer, loss)` steps on the same global batches in both."""

    def run(size, rank):
        torch.manual_seed(0)
        model, optimizer = build()
        engine = size > 1 and shoal.Engine(model, optimizer, shoal.Config(**settings))

        def loss(batch):
            return model(batch.chunk(size)[rank].to(engine.device if engine else "cpu"))

        seen = train(model, optimizer, loss)
        return seen or 0, engine.state_dict() if engine else model.state_dict()

    expected = run(1, 0)
    for actual in ranks.run(partial(run, 2), 2):
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=1e-4)


def step(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def test_a_frozen_teacher_follows_the_student():
    class Distilled(nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = Net(), Net().requires_grad_(False)

        def forward(self, tokens):
            return self.student(tokens) * self.teacher(toys.sentences(2).to(tokens))

    def train(model, optimizer, loss):
        for number in range(4):
            step(optimizer, loss(toys.sentences(4, seed=number)))
            pairs = zip(model.teacher.parameters(), model.student.parameters(), strict=True)
            with torch.no_grad():
                for teacher, student in pairs:
                    teacher.lerp_(student, 0.3)

    in_one_process_and_on_two_ranks(lambda: (m := Distilled(), toys.sgd(m.student)), train)


def with_a_frozen_block():
    (model := Net()).blocks[1].requires_grad_(False)
    trained = [each for each in model.parameters() if each.requires_grad]
    return model, torch.optim.AdamW(trained, 0.01, eps=1e-4)


def thaw(model, optimizer):
    block = model.blocks[1].requires_grad_(True)
    optimizer.add_param_group({"params": block.parameters(), "lr": 0.03})


def test_a_layer_is_thawed_into_a_new_group():
    def train(model, optimizer, loss):
        for number in range(4):
            if number == 2:
                thaw(model, optimizer)
            step(optimizer, loss(toys.sentences(4, seed=number)))

    in_one_process_and_on_two_ranks(with_a_frozen_block, train)


def test_a_run_that_has_added_a_group_resumes(tmp_path):
    def train(rank, resumes):
        torch.manual_seed(0)
        model, optimizer = with_a_frozen_block()
        engine = shoal.Engine(model, optimizer)
        if resumes:
            with pytest.raises(shoal.CheckpointError, match="add_param_group"):
                engine.load(tmp_path)
            thaw(model, optimizer)
            engine.load(tmp_path)
        for micro_batches in engine.batches(toys.sentences(24), 4, 2):
            if engine.step_count == 2:
                thaw(model, optimizer)
            for batch in micro_batches:
                engine.backward(model(batch))
            if engine.step().step == 4 and not resumes:
                engine.save(tmp_path)
        return engine.state_dict()

    expected = ranks.run(partial(train, resumes=False), 2)[0]
    toys.assert_same_tensors(ranks.run(partial(train, resumes=True), 3)[0], expected)


def test_an_embedding_with_max_norm():
    def train(model, optimizer, loss):
        for number in range(3):
            step(optimizer, loss(toys.sentences(4, seed=number)))

    build = partial(Net, tied=False, max_norm=1.0)
    in_one_process_and_on_two_ranks(lambda: (model := build(), toys.sgd(model)), train)


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        layers = ([nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh()] for _ in range(2))
        self.blocks = nn.ModuleList(nn.Sequential(*each) for each in layers)

    def forward(self, images):
        for block in self.blocks:
            images = block(images)
            assert images.is_contiguous(memory_format=torch.channels_last)
        return (images - 0.3).square().mean()


@pytest.mark.cpu_only
def test_sync_batch_norm_and_channels_last():
    def build():
        model = Convolutions().to(memory_format=torch.channels_last)
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model) if "RANK" in os.environ else model
        return model, toys.sgd(model)

    def train(model, optimizer, loss):
        for number in range(3):
            images = torch.randn(4, 4, 5, 5, generator=torch.Generator().manual_seed(number))
            (last := loss(images)).backward()
            gradient = model.blocks[1][0].weight.grad.clone()
            optimizer.step()
            optimizer.zero_grad()
        assert last.isfinite() and gradient.is_contiguous(memory_format=torch.channels_last)
        return [gradient, optimizer.state_dict()["state"][0]["momentum_buffer"]]

    in_one_process_and_on_two_ranks(build, train)


def test_autocast():
    def train(model, optimizer, loss):
        for number in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                value = loss(toys.sentences(4, seed=number))
            step(optimizer, value)

    in_one_process_and_on_two_ranks(lambda: (m := Net(), toys.sgd(m)), train, 3e-3, stage=2)


def test_an_average_is_sharded_and_follows_the_master_weights():
    def train(rank):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := Net()).parameters(), lr=1e-3)
        engine = shoal.Engine(model, optimizer, shoal.Config(precision="bf16"))
        averaging = torch.optim.swa_utils.get_ema_multi_avg_fn(0.99)
        average, expected = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=averaging), {}
        for _ in range(4):
            step(optimizer, model(toys.sentences(2, seed=rank).to(engine.device)))
            average.update_parameters(model)
            for name, values in engine.state_dict().items():
                expected[name] = expected.get(name, values).lerp(values, 0.01)
        assert all("sharded" in repr(each) for each in average.parameters())
        torch.testing.assert_close(average.module.state_dict(), expected, atol=1e-7, rtol=1e-6)

    ranks.run(train, 2)


@pytest.mark.medium
def test_a_call_that_one_rank_makes_alone_raises_and_does_not_hang():
    def train(rank):
        model = Net()
        engine = shoal.Engine(model, optimizer := toys.sgd(model), shoal.Config(stage=2))
        model(toys.sentences(2).to(engine.device)).backward()
        if rank == 0:
            optimizer.step()
        dist.barrier()

    first, _ = ranks.errors(train, 2, limit=40)
    assert isinstance(first, shoal.ShoalError) and "step()" in str(first)


def test_a_gradient_that_is_kept_past_its_step_raises_and_a_clone_stays():
    def train(rank):
        model = Net()
        engine = shoal.Engine(model, optimizer := toys.sgd(model))
        batch = toys.sentences(2).to(engine.device)
        model(batch).backward()
        kept, clone = model.head.weight.grad, copy.deepcopy(model.head.weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        step(optimizer, model(batch))
        assert clone.norm() > 0
        with pytest.raises(shoal.ShoalError, match=r"earlier step.*clone"):
            kept.norm()

    ranks.run(train, 2)


def test_the_last_batch_is_cut_evenly():
    class Normalized(nn.Sequential):
        def forward(self, rows):
            self.sizes.append(len(rows))
            return super().forward(rows).square().mean()

    def train(rank):
        model, engine = toys.start(lambda: Normalized(nn.Linear(3, 3), nn.BatchNorm1d(3)))
        model.sizes = []
        for micro_batches in engine.batches(torch.randn(13, 3), 8, 4):
            for batch in micro_batches:
                engine.backward(model(batch))
            engine.step()
        return model.sizes

    assert ranks.run(train, 2) == [[4, 3], [4, 2]]


@pytest.mark.parametrize("stage", [1, 3])
def test_a_rank_reads_the_last_gradient_after_the_others_have_dropped_their_engines(stage):
    def train(rank):
        toys.shrink_thresholds()
        optimizer = toys.sgd(model := Net())
        engine = shoal.Engine(model, optimizer, shoal.Config(stage=stage))
        model(toys.sentences(2, seed=rank).to(engine.device)).backward()
        optimizer.step()
        gradient = model.blocks[0].up.weight.grad
        if rank:
            seen = [gradient.cpu().clone(), gradient.norm().item()]
            del engine
        dist.barrier()
        return seen if rank else [gradient.cpu().clone(), gradient.norm().item()]

    torch.testing.assert_close(*ranks.run(train, 2), rtol=0, atol=0)


def test_a_16_bit_parameter_takes_what_the_script_makes_of_its_gradient():
    def train(rank, assigns):
        torch.manual_seed(0)
        optimizer = toys.sgd(model := Net())
        engine = shoal.Engine(model, optimizer, shoal.Config(precision="bf16"))
        for step in range(2):
            model(toys.sentences(2, seed=10 * step + rank).to(engine.device)).backward()
            for each in model.parameters():
                each.grad = each.grad * 0.5 if assigns else each.grad.mul_(0.5)
            optimizer.step()
            optimizer.zero_grad()
        return engine.state_dict()

    ranks.run(lambda rank: toys.assert_same_tensors(train(rank, True), train(rank, False)), 2)


@pytest.mark.float64
def test_a_cast_and_back_is_named_and_training_goes_on():
    def train(rank):
        optimizer = toys.sgd(model := Net())
        engine = shoal.Engine(model, optimizer)
        batch = toys.sentences(2, seed=rank).to(engine.device)
        model.blocks[1].double().float()
        model(batch).backward()
        with pytest.raises(shoal.ShoalError, match=r"blocks\.1.*cannot keep a cast"):
            optimizer.step()
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
        return engine.state_dict()

    toys.assert_same_tensors(*ranks.run(train, 2))
