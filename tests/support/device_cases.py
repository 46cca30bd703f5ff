"""Runs on the simulated accelerator that between them need each of Shoal's waits."""

from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoal
from shoal import Offload
from shoal.generation.rollout import Timings
from shoal.system import devices, transfers
from tests.support import accelerator, cases, families, groups, pipelines, ranks, resuming, toys

EVERYTHING = Offload(optimizer="host", weights=True, activations=True)
CASES = {}


def case(function):
    CASES[function.__name__.replace("_", " ")] = function
    return function


def training(name="plain", size=2, **settings):
    run = cases.case(name, 0.0, data=toys.sentences(22), config=settings | {"clip_norm": 0.5})
    return partial(run.assert_matches_torch, size)


CASES |= {
    "stage 3": training("skipped blocks"),
    "all offloaded": training(offload=EVERYTHING),
    "stage 0": training("micro-batches with no call", stage=0),
    "stage 1": training("two calls per micro-batch", stage=1, size=3),
    "stage 2, optimizer on the host": training(stage=2, offload=Offload(optimizer="host")),
    "reproducible": training("experts", reproducible=True),
    "late sums on the host": training(
        "reentrant checkpoints", reproducible=True, offload=Offload(optimizer="host")
    ),
    "one rank, all offloaded": training(size=1, offload=EVERYTHING),
    "tensor parallel": training(
        tensor_parallel=2, tp_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
    ),
    "hybrid, stage 1": training(size=4, replicas=2, stage=1),
    "hybrid, optimizer on the host": training(
        size=4, replicas=2, offload=Offload(optimizer="host")
    ),
    "hybrid, reproducible": training(size=4, replicas=2, reproducible=True),
}


@case
def whole_matrices_under_tensor_parallelism():
    plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
    toys.Training(
        optimizer=lambda model: shoal.optim.Lamb(model.parameters(), eps=1e-4),
        config={"tensor_parallel": 2, "tp_plan": plan},
    ).assert_matches_torch(2)


@case
def a_pipeline_with_tied_weights():
    run = pipelines.Case(pipelines.Stack)
    actual = ranks.run(lambda _: run.with_shoal(pipeline_parallel=2), 2)[0]
    pipelines.assert_close(actual, run.with_torch())


@case
def the_optimizers_state_is_read_by_one_rank():
    def train(rank):
        torch.manual_seed(0)
        engine = shoal.Engine(model := toys.Net(), optimizer := toys.sgd(model))
        engine.backward(model(toys.sentences(2).to(engine.device)))
        engine.step()
        state = optimizer.state_dict()["state"] if rank == 0 else None
        engine.barrier()
        reader, values = transfers.SideReader(engine.device), torch.zeros(9, device=engine.device)
        values.copy_(torch.ones(9).pin_memory(), non_blocking=True)
        reader.mark()
        assert reader.read(values).tolist() == [1] * 9
        return state

    torch.manual_seed(0)
    optimizer = toys.sgd(model := toys.Net())
    model(toys.sentences(2)).backward()
    optimizer.step()
    torch.testing.assert_close(ranks.run(train, 2)[0], optimizer.state_dict()["state"])


@case
def hybrid_gradients_that_are_dropped_while_they_are_reduced():
    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(replicas=2, stage=2)
        batch = toys.sentences(2).to(engine.device)
        for step in range(2):
            if step:
                engine.backward(model(batch) * 7)
                engine.zero_grad()
            engine.backward(model(batch))
            engine.step()
        return engine.state_dict()

    torch.manual_seed(0)
    optimizer = toys.sgd(model := toys.Net())
    for _ in range(2):
        model(toys.sentences(2)).backward()
        optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(ranks.run(train, 4)[0], model.state_dict())


@case
def hybrid_with_gradients_in_bf16():
    run = toys.Training(data=toys.sentences(8)).but(replicas=2, reduce_dtype="bf16")
    toys.assert_close(run.with_shoal(4), run.with_torch(), tolerance=1e-3)


@case
def hybrid_with_experts():
    def train(rank):
        return families.take_steps(*families.start("mixtral", replicas=2, expert_parallel=2))

    families.assert_close(ranks.run(train, 4)[0], families.train_with_torch("mixtral"))


@case
def chunks_on_the_host():
    settings = {"sequence_chunk": 4, "offload": Offload(activations=True)}
    actual = ranks.run(lambda _: families.take_steps(*families.start("llama", **settings)), 1)[0]
    families.assert_close(actual, families.train_with_torch("llama"))


def as_on_the_cpu(size, optimizer, steps=4, **settings):
    """A lossy method gives what it gives there, but where a last bit tips a rounding."""

    def train(rank, device):
        model, engine = resuming.start(
            optimizer, device=device, placement="partitioned", **settings
        )
        resuming.train(model, engine, steps - 1)
        with engine.gathered(writable=True):
            model.blocks[0].up.bias.data.zero_()
        resuming.train(model, engine, steps)
        return torch.cat([each.flatten() for each in engine.state_dict().values()])

    def run():
        actual, expected = (ranks.run(partial(train, device=d), size)[0] for d in ("auto", "cpu"))
        assert (actual - expected).abs().lt(1e-4).float().mean() > 0.97

    return run


ON_HOST = partial(Offload, optimizer="host")
CASES |= {
    "overlap": training(offload=ON_HOST(overlap=True)),
    "zenflow": as_on_the_cpu(
        2, toys.sgd, stage=2, offload=ON_HOST(zenflow=shoal.ZenFlow(update_interval=2))
    ),
    "zero++": as_on_the_cpu(
        4, toys.sgd, replicas=2, gather_dtype="int8", reduce_dtype="int8", offload=ON_HOST()
    ),
    "1-bit": as_on_the_cpu(2, lambda m: shoal.optim.OneBitAdam(m.parameters(), 1e-3, 3, eps=1e-2)),
}


@case
def edits_and_evaluation_between_backward_and_step():
    """The evaluation's weights may still be on their way when the host would update them."""

    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(offload=Offload(optimizer="host", weights=True))
        batch = toys.sentences(2).to(engine.device)
        with engine.gathered(writable=True), torch.no_grad():
            model.embedding.weight.mul_(2)
        engine.backward(model(batch))
        torch.accelerator.synchronize()
        with torch.no_grad():
            model(batch)
        engine.step()
        return engine.state_dict()

    torch.manual_seed(0)
    model = toys.Net()
    model.embedding.weight.data.mul_(2)
    model(toys.sentences(2)).backward()
    toys.sgd(model).step()
    torch.testing.assert_close(ranks.run(train, 2)[0], model.state_dict())


@case
def weights_that_are_overwritten_after_an_evaluation():
    def train(rank):
        model, engine = toys.start(offload=Offload(optimizer="host", weights=True))
        batch = toys.sentences(2).to(engine.device)
        with torch.no_grad():
            loss = model(batch)
        placement, indices = engine._model.placement, range(len(engine._model.parameters))
        placement.overwrite(indices, (), lambda index, span, values: values.zero_())
        return loss.item()

    torch.manual_seed(0)
    torch.testing.assert_close(ranks.run(train, 1)[0], toys.Net()(toys.sentences(2)).item())


@case
def gradients_that_follow_their_reduction():
    def route(blocks, hidden, tokens):
        for index in (0, 1, 2, 0, 1, 0, 2, 2, 1, 0, 1, 2, 0):
            hidden = checkpoint(blocks[index], hidden, use_reentrant=True)
        return hidden

    run = toys.Training(partial(toys.Net, route=route), data=toys.sentences(8), batch_size=4)
    run.but(stage=1).assert_matches_torch(2)


@case
def a_device_with_one_stream():
    def measure(rank):
        with accelerator.synchronizations() as waits:
            devices.synchronize(devices.select("sim", 0))
        assert len(waits) == 1

    with mock.patch.dict(ranks.SIMULATED, basic=True):
        ranks.run(measure, 1)


@case
def copies_between_other_streams():
    def use(rank):
        device = devices.select("sim", 0)
        host = devices.host_buffer((4,), torch.float32, device).fill_(2)
        upload = transfers.Copy(values := torch.empty(4, device=device), host)
        with devices.on_stream(devices.new_stream(device)):
            upload.wait()
            assert values.tolist() == [2] * 4
        transfers.Copy(host, values + 1)  # Nobody waits for it, and its source is freed.
        torch.zeros(4, device=device)
        devices.synchronize_all_streams(device)
        assert host.tolist() == [3] * 4
        transfers.Copy(values, host).wait()
        transfers.finish_uploads(device)
        host.zero_()
        assert values.tolist() == [3] * 4

    ranks.run(use, 1)


@case
def downloads_hold_little_memory_and_the_host_waits_once():
    def download(device, count):
        downloads, arrived = transfers.Downloads(), []
        for number in range(count):
            values = torch.full((1024,), number, dtype=torch.float32, device=device)
            downloads.add(values, lambda host: arrived.append(host.mean().item()))
        with accelerator.synchronizations() as waits:
            downloads.finish()
        assert arrived == list(range(count)) and len(waits) <= 1

    def use(rank):
        download(device := devices.select("sim", 0), 8)
        assert torch.accelerator.max_memory_allocated() <= (transfers.MAX_HELD + 1) * 4096
        transfers.MAX_STAGED, before = 2 * 4096, accelerator.peak_pinned_bytes()
        download(device, 40)
        assert accelerator.peak_pinned_bytes() == before

    ranks.run(use, 1)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(12))

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden.square().mean()


@case
def offloaded_activations_leave_the_device_and_are_prefetched():
    def train(rank):
        model, engine = toys.start(Deep, offload=Offload(activations=True))
        inputs, levels = torch.randn(2048, 16, device=engine.device), []
        base = torch.accelerator.memory_allocated()
        started, prefetch = [], transfers.HostCopy.prefetch
        fetch = transfers.HostCopy.fetch
        transfers.HostCopy.prefetch = lambda self: started.append(id(self)) or prefetch(self)
        transfers.HostCopy.fetch = lambda self, dtype: (
            levels.append(len(set(started)) - started_before(self)) or fetch(self, dtype)
        )

        def started_before(copy):
            return list(dict.fromkeys(started)).index(id(copy)) + 1

        with accelerator.synchronizations() as waits:
            loss = model(inputs)
            held = torch.accelerator.memory_allocated() - base
            engine.backward(loss)
        assert not [each for each in waits if "transfers" in each], waits
        assert held < 3 * inputs.nbytes
        assert torch.accelerator.max_memory_allocated() - base < 9 * inputs.nbytes
        assert min(levels[:-3]) >= 1  # Each was fetched with a later copy already under way.

    ranks.run(train, 1)


@case
def timings_and_barriers_wait_for_the_device():
    def measure(rank):
        model, engine = toys.start()
        host = devices.host_buffer((), torch.float32, engine.device)

        def write(value):
            host.copy_(torch.full((), float(value), device=engine.device), non_blocking=True)

        with Timings({}, engine.device).of("decode"):
            write(1)
        assert host == 1
        write(2)
        dist.barrier()
        assert host == 2
        with engine.profile(), accelerator.synchronizations() as waits:
            toys.take_step(model, engine)
        assert any("profile/timeline.py" in each for each in waits)

    groups.run(measure, 1)
