"""Shoal's `DistributedDataParallel` and `fully_shard`, against torch's."""

import gc
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import torch as safetensors
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as state_dicts
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import shoal
from shoal.compat import torch as ours
from tests.support import loops, ranks, toys
from tests.support.toys import Net


def on_two_ranks(function, backend="gloo", limit=90):
    def joined(rank):
        dist.init_process_group(backend)
        return function(rank)

    return ranks.run(joined, 2, limit)


def under_ddp(model, optimizer):
    return ours.DistributedDataParallel(model), None


@pytest.mark.medium
def test_every_loop_means_what_it_does_under_ddp(placement):
    on_two_ranks(lambda rank: loops.assert_like_ddp(under_ddp), limit=120)


def test_buffers_unused_parameters_and_two_wrappers_with_two_optimizers():
    class Critic(nn.Sequential):
        def forward(self, rows):
            return self[1](self[0](rows)) if rows[0, 0] > 0 else self[2](self[1](rows))

    def train(wrap, rank):
        torch.manual_seed(rank)
        maker, critic = nn.Linear(4, 4), Critic(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        wrapped = [wrap(each, find_unused_parameters=True) for each in (maker, critic)]
        optimizers = [toys.sgd(each) for each in wrapped]
        for _ in range(4):
            for optimizer, sign in zip(optimizers, (1, -1), strict=True):
                optimizer.zero_grad()
                (sign * wrapped[1](wrapped[0](torch.randn(5, 4))).tanh().mean()).backward()
                optimizer.step()
        return loops.through_a_file([each.state_dict() for each in wrapped]) if rank == 0 else 0

    def compare(rank):
        expected = train(nn.parallel.DistributedDataParallel, rank)
        torch.testing.assert_close(train(ours.DistributedDataParallel, rank), expected)

    on_two_ranks(compare)


def test_what_the_script_took_before_the_first_pass_stays_live_and_wrappers_may_come_and_go():
    def train(wrap, rank):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        optimizer, early = toys.adamw(model), model.state_dict()
        holder, seen = SimpleNamespace(state=optimizer.state), []
        torch.manual_seed(rank)
        for epoch in range(2):
            wrapped = wrap(model)
            for _ in range(2):
                wrapped(torch.randn(5, 4)).tanh().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                model[1].running_mean += rank  # Rank 0's counts in the next pass.
            seen.append([len(holder.state), loops.through_a_file(early)] if not epoch else 0)
            del wrapped
            gc.collect()
        return seen, loops.through_a_file([model.state_dict(), optimizer.state_dict()["state"]])

    def compare(rank):
        actual, expected = (
            train(each.DistributedDataParallel, rank) for each in (ours, nn.parallel)
        )
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)

    on_two_ranks(compare)


def test_what_would_silently_differ_from_ddp_raises():
    def train(rank):
        wrapped, batch = ours.DistributedDataParallel(model := Net()), toys.sentences(2, seed=rank)
        optimizer = toys.adamw(model)
        wrapped(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        model(batch).backward()
        with pytest.raises(shoal.ShoalError, match=r"no call of the wrapper.*autograd.grad"):
            model.head.weight.grad.square()
        optimizer.state_dict()["state"][0]["exp_avg"].zero_()
        with pytest.raises(shoal.ShoalError, match="load_state_dict"):
            optimizer.step()

    on_two_ranks(train)


@pytest.mark.slow
def test_a_first_pass_on_one_rank_alone_raises():
    def look(rank):
        wrapped = ours.DistributedDataParallel(Net())
        if rank == 0:
            wrapped(toys.sentences(2))
        dist.barrier()

    assert "which all ranks must make" in str(ranks.errors(look, 2, limit=40)[0])


def test_a_whole_model_is_saved_after_the_process_group_has_ended(tmp_path, placement):
    def train(rank):
        torch.manual_seed(0)
        wrapped = ours.DistributedDataParallel(nn.Linear(40, 40))
        optimizer = toys.adamw(wrapped)
        wrapped(torch.ones(40)).sum().backward()
        optimizer.step()
        expected = loops.through_a_file([wrapped.module.state_dict(), optimizer.state_dict()])
        dist.destroy_process_group()
        if rank == 0:
            torch.save([wrapped.module, optimizer.state_dict()], tmp_path / "all.pt")
            module, state = torch.load(tmp_path / "all.pt", weights_only=False)
            torch.testing.assert_close(module.state_dict(), expected[0], atol=0, rtol=0)
            torch.testing.assert_close(state["state"], expected[1]["state"], atol=0, rtol=0)
        ranks.wait_until((tmp_path / "all.pt").exists)

    on_two_ranks(train, "shoal")


def test_an_unknown_optimizer_is_right_and_says_how_to_shard_it():
    class Normalized(torch.optim.SGD):
        def step(self):
            gradients = [each.grad for each in self.param_groups[0]["params"]]
            norm = nn.utils.get_total_norm(gradients)
            for each in gradients:
                each.div_(norm)
            super().step()

    def train(rank):
        with warnings.catch_warnings(record=True, action="always") as caught:
            make = lambda model: Normalized(model.parameters(), 0.1)  # noqa: E731
            loops.assert_like_ddp(under_ddp, ["plain"], make)
        return ["shoal_sharding" in str(each.message) for each in caught]

    assert on_two_ranks(train) == [[True], []]


def test_what_cannot_be_reproduced_is_refused_by_name():
    def refuse(rank):
        wrapped, sharded = ours.DistributedDataParallel(Net()), ours.fully_shard(Net())
        group = dist.new_group([rank], use_local_synchronization=True)
        for words, call in [
            ("communication hook", lambda: wrapped.register_comm_hook(None, print)),
            ("join", wrapped.join),
            ("second wrapper", lambda: ours.DistributedDataParallel(wrapped)),
            ("second wrapper", lambda: [ours.DistributedDataParallel(wrapped.module), wrapped()]),
            ("second wrapper", lambda: ours.DistributedDataParallel(sharded)),
            ("second wrapper", lambda: ours.fully_shard(wrapped)),
            ("second wrapper", lambda: ours.fully_shard(sharded)),
            ("only some ranks", lambda: ours.DistributedDataParallel(Net(), process_group=group)),
            ("mixed_precision", lambda: ours.DistributedDataParallel(Net(), mixed_precision=1)),
            ("shard_placement_fn", lambda: ours.fully_shard(Net(), shard_placement_fn=print)),
            ("set_all_reduce_hook", lambda: sharded.set_all_reduce_hook(print)),
        ]:
            with pytest.raises(shoal.ConfigError, match=words):
                call()

    on_two_ranks(refuse)


def start_fsdp(library, **options):
    """As FSDP's tutorial does: on `meta`, and initialized once it is sharded."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    first = Net(tied=False).state_dict()
    with torch.device("meta"):
        model = Net(tied=False)
    for module in (*model.blocks, model):
        library.fully_shard(module, mesh=mesh, **options)
    model.to_empty(device="cpu")
    full = state_dicts.StateDictOptions(full_state_dict=True)
    state_dicts.set_model_state_dict(model, first, options=full)
    return model, toys.adamw(model)


def train_fsdp(model, optimizer, steps):
    norms = []
    for step in steps:
        for part in range(2):
            model.set_requires_gradient_sync(part == 1)
            model(toys.sentences(2, seed=100 * step + 10 * part + dist.get_rank())).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).full_tensor().item())
        optimizer.step()
        optimizer.zero_grad()
    return norms, {name: each.full_tensor() for name, each in model.state_dict().items()}


@pytest.mark.medium
def test_fully_shard_trains_as_fsdp_does_and_each_resumes_the_others_checkpoint(
    tmp_path, placement
):
    def save_and_go_on(library):
        model, optimizer = start_fsdp(library)
        train_fsdp(model, optimizer, range(2))
        weights, state = state_dicts.get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path / library.__name__)
        return train_fsdp(model, optimizer, range(2, 4))

    def resume(library, source):
        model, optimizer = start_fsdp(library)
        weights, state = state_dicts.get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=tmp_path / source.__name__)
        state_dicts.set_state_dict(
            model, optimizer, model_state_dict=weights, optim_state_dict=state
        )
        return train_fsdp(model, optimizer, range(2, 4))

    def compare(rank):
        assert_close = partial(torch.testing.assert_close, atol=2e-5, rtol=1e-4)
        expected = save_and_go_on(fsdp)
        assert_close(save_and_go_on(ours), expected)
        assert_close(resume(ours, fsdp), expected)
        assert_close(resume(fsdp, ours), expected)

    on_two_ranks(compare)


def test_a_mixed_precision_policy_keeps_fp32_weights():
    def compare(rank):
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        actual, expected = (
            train_fsdp(*start_fsdp(library, mp_policy=policy), range(2)) for library in (ours, fsdp)
        )
        torch.testing.assert_close(actual, expected, atol=3e-3, rtol=1e-2)

    on_two_ranks(compare)


def test_habits_that_take_parameters_for_dtensors(tmp_path):
    def train(library):
        model, optimizer = start_fsdp(library)
        average, weight = [each.detach().clone() for each in model.parameters()], "head.weight"
        train_fsdp(model, optimizer, range(1))
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / library.__name__)
        train_fsdp(model, optimizer, range(1, 2))
        with torch.no_grad():
            for kept, parameter in zip(average, model.parameters(), strict=True):
                kept.lerp_(parameter, 0.5)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path / library.__name__)
        loaded = model.state_dict()[weight].full_tensor()
        model(toys.sentences(2, seed=dist.get_rank())).backward()
        gradients = [each.grad for each in model.parameters()]
        dist.all_reduce(squares := sum(each.to_local().square().sum() for each in gradients))
        norm = nn.utils.get_total_norm(gradients).full_tensor()
        whole = model.get_parameter(weight).full_tensor().detach()
        return [each.full_tensor() for each in average], loaded, squares, norm, whole

    def compare(rank):
        torch.testing.assert_close(train(ours), train(fsdp), atol=2e-5, rtol=1e-4)

    on_two_ranks(compare)


def test_a_padded_buffer_that_the_backend_still_holds_is_not_taken_for_the_scripts():
    def train(rank):
        gather, held = DTensor.full_tensor, []

        def holding(tensor):
            """Gloo's thread may let go of an all-gather's output well after the wait has ended."""
            whole = gather(tensor)
            held.append(whole.new_empty(0).set_(whole.untyped_storage()))
            return whole

        DTensor.full_tensor = holding
        actual, expected = (train_fsdp(*start_fsdp(each), range(1)) for each in (ours, fsdp))
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)

    on_two_ranks(train)


@pytest.mark.parametrize("settings", [{"stage": 3}, {"precision": "bf16"}], ids=str)
def test_an_early_state_dict_follows_weights_that_are_sharded_or_cast(settings, placement):
    def train(rank):
        toys.shrink_thresholds()
        optimizer, early = toys.sgd(model := Net()), model.state_dict()
        column = model.blocks[0].up.weight.detach()[1:, 2]
        wrapped = ours.DistributedDataParallel(model, config=shoal.Config(**settings))
        for _ in range(2):
            wrapped(toys.sentences(2, seed=rank)).backward()
            optimizer.step()
            early["blocks.1.up.weight"].mul_(0.5)
            expected = loops.through_a_file(model.state_dict())
            toys.assert_same_tensors({k: v.clone() for k, v in early.items()}, expected)
            assert torch.equal(column, expected["blocks.0.up.weight"][1:, 2])
        if rank == 0:
            toys.assert_same_tensors(loops.through_a_file(early), expected)
        dist.barrier()

    on_two_ranks(train)


def test_weights_in_one_storage_a_twin_and_a_mapped_file_follow_two_wrappers(tmp_path, placement):
    def train(wrap, rank):
        torch.manual_seed(0)
        model, twin = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
        safetensors.save_file(model.state_dict(), path := tmp_path / f"{wrap.__module__}{rank}")
        model.load_state_dict(loaded := safetensors.load_file(path), assign=True)
        model[1].weight.data, model[0].weight.data = torch.randn(8, 4).chunk(2)
        twin.load_state_dict(early := model.state_dict(), assign=True)
        local = model[1].bias.detach()
        optimizer, wrapped = toys.sgd(model), wrap(model)
        for _ in range(2):
            wrapped(torch.full((1, 4), rank + 1.0)).tanh().sum().backward()
            optimizer.step()
            wrapped = wrap(wrapped.module) if wrap is ours.DistributedDataParallel else wrapped
        return loops.through_a_file([early, twin.state_dict(), loaded["0.bias"], local])

    def compare(rank):
        kinds = ours.DistributedDataParallel, nn.parallel.DistributedDataParallel
        torch.testing.assert_close(*(train(kind, rank) for kind in kinds))

    on_two_ranks(compare)


def test_views_that_could_not_follow_are_refused_and_stay_valid():
    def refuse(rank):
        array = (model := nn.Linear(4, 4)).weight.detach().numpy()
        with pytest.raises(shoal.ConfigError, match="A NumPy array shares the memory of 'weight'"):
            ours.DistributedDataParallel(model)(torch.ones(4))
        assert (array == model.weight.detach().numpy()).all()
        nn.utils.vector_to_parameters(
            flat := torch.ones(20), (model := nn.Linear(4, 4)).parameters()
        )
        with pytest.raises(shoal.ConfigError, match=rf"A larger tensor, of shape \({len(flat)},\)"):
            ours.DistributedDataParallel(model)(torch.ones(4))

    on_two_ranks(refuse)


def test_an_optimizer_that_is_not_sharded_steps_a_bf16_model_and_is_refused_under_a_precision():
    def train(wrap, dtype=torch.bfloat16):
        torch.manual_seed(0)
        model, scale = nn.Linear(4, 4).to(dtype), nn.Parameter(torch.ones(()))
        optimizer, wrapped = torch.optim.Adam([*model.parameters(), scale], 0.1), wrap(model)
        (wrapped(torch.randn(2, 4).to(dtype)).float() * scale).square().sum().backward()
        optimizer.step()
        return model.state_dict()

    def compare(rank):
        warnings.filterwarnings("ignore", "This Adam is not sharded")
        kinds = ours.DistributedDataParallel, nn.parallel.DistributedDataParallel
        torch.testing.assert_close(*map(train, kinds))
        with pytest.raises(shoal.ConfigError, match="so it has no master weights"):
            train(partial(kinds[0], config=shoal.Config(precision="bf16")), torch.float32)

    on_two_ranks(compare)
