"""Checkpoints that DeepSpeed and torch.distributed.checkpoint wrote."""

import os
import shutil
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import shoal
from shoal import CheckpointError
from tests.saved.specimen import Specimen, inputs, make_optimizer, make_scheduler
from tests.support import SAVED, ranks, saves, toys
from tests.support.toys import Net

DEEPSPEED = SAVED / "deepspeed"
CASES = sorted(path.name for path in DEEPSPEED.iterdir())


def start_specimen(case, **settings):
    model = Specimen()
    optimizer = make_optimizer(model)
    if "fused" in case:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=1.0)
    scheduler = None if "fused" in case else make_scheduler(optimizer)
    config = shoal.Config(precision=case.split("-")[1], **settings)
    return model, optimizer, shoal.Engine(model, optimizer, config, scheduler=scheduler)


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES)
def test_all_that_deepspeed_held_is_loaded_without_it(case, tmp_path, placement):
    def work(rank):
        sys.modules["deepspeed"] = None
        model, optimizer, engine = start_specimen(case)
        loaded = engine.load(DEEPSPEED / case)
        assert (loaded.step, loaded.extra["epoch"], loaded.extra["args"]) == (3, 7, {"lr": 0.5})
        assert loaded.extra["best"].tolist() == [0, 1, 2]
        engine.save(tmp_path)
        engine.backward(model(inputs(0)))
        return engine.step(), [group["lr"] for group in optimizer.param_groups]

    stats, rates = ranks.run(work, 2)[0]
    assert (stats.step, stats.loss_scale) == (4, 128 if "fp16" in case else 1)
    assert (stats.lr, rates) == ((0.01, [0.01]) if "fused" in case else (0.005, [0.0025, 0.005]))
    ours = saves.read_plainly(saves.latest(tmp_path))
    held = load_file(DEEPSPEED / case / "held.safetensors")
    del held["head.weight"]
    for name, value in held.items():
        key = f"optimizer/{name}" if "/" in name else f"model/{name}"
        assert ours[key].double().equal(value.double()), name
    assert sum("/" in name for name in held) == 12


@pytest.mark.parametrize("case", [case for case in CASES if "fp32" in case])
def test_the_next_step_is_the_one_that_torch_takes_from_deepspeeds_state(case):
    def work(rank):
        model, _, engine = start_specimen(case)
        engine.load(DEEPSPEED / case)
        engine.backward(model(inputs(5)))
        engine.step()
        return engine.state_dict()

    held, model = load_file(DEEPSPEED / case / "held.safetensors"), Specimen()
    model.load_state_dict({name: value for name, value in held.items() if "/" not in name})
    optimizer = make_optimizer(model)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            moments = {moment: held[f"{name}/{moment}"] for moment in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter] = moments | {"step": torch.tensor(3.0)}
    for group in optimizer.param_groups:
        group["lr"] /= 2
    model(inputs(5)).backward()
    optimizer.step()
    torch.testing.assert_close(ranks.run(work, 4)[0], model.state_dict(), atol=1e-6, rtol=0)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_in_a_file_runs(tmp_path):
    folder = shutil.copytree(DEEPSPEED / "stage0-fp32", tmp_path / "run")
    file = folder / "global_step3" / "mp_rank_00_model_states.pt"
    contents = {"module": Specimen().state_dict(), "global_steps": 3, "dp_world_size": 1}
    torch.save(contents | {"trap": Payload(tmp_path / "ran")}, file)
    loaded = ranks.run(lambda rank: shoal.Engine(Specimen()).load(folder), 1)[0]
    assert loaded.extra["trap"] == str(tmp_path / "ran") and not (tmp_path / "ran").exists()


def flip_value_of(name):
    """Finds a value that the file holds, as its other bytes are mostly padding."""

    def flip(path):
        held = load_file(path.parents[1] / "held.safetensors")[name].flatten()
        found = (path.read_bytes().find(value.numpy().tobytes()) for value in held.split(1))
        saves.flip_byte(path, max(found))

    return flip


OPTIMIZER = "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        (OPTIMIZER, Path.unlink, "is missing"),
        (OPTIMIZER, lambda path: os.truncate(path, 2000), "has been cut short"),
        (OPTIMIZER, flip_value_of("embedding.weight/exp_avg"), "has been altered"),
        (OPTIMIZER, lambda path: saves.flip_byte(path, 200), "has been altered"),
        ("global_step3/zero_pp_rank_2_mp_rank_00_model_states.pt", Path.unlink, "is missing"),
        ("latest", lambda path: path.write_text("../elsewhere"), "names the tag '../elsewhere'"),
        ("latest", lambda path: path.write_text(".."), "names the tag '..'"),
        ("latest", lambda path: path.write_text("/tmp"), "names the tag '/tmp'"),
        ("latest", lambda path: path.write_text(""), "names the tag ''"),
        ("global_step3/mp_rank_01_model_states.pt", Path.touch, "of a tensor-parallel job"),
    ],
)
def test_a_damaged_or_unsupported_deepspeed_checkpoint(tmp_path, name, damage, words):
    folder = shutil.copytree(DEEPSPEED / "stage3-fp32", tmp_path / "run")
    damage(folder / name)
    for error in ranks.errors(lambda rank: start_specimen("stage3-fp32")[2].load(folder), 2):
        assert isinstance(error, CheckpointError)
        assert words in str(error) and Path(name).name in str(error)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_that_names_the_latest_tag_may_be_written_by_hand(tmp_path, encoding):
    folder = shutil.copytree(DEEPSPEED / "stage1-fp32", tmp_path / "run")
    (folder / "global_step3").rename(folder / "best")
    (folder / "latest").write_bytes("best \r\n".encode(encoding))
    assert ranks.run(lambda rank: shoal.Engine(Specimen()).load(folder).step, 1) == [3]


def train_with_torch(folder, how, rank):
    """Saves with DCP after two steps. Returns the weights then, and after one more."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Net()
    if how != "unsharded":
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        columns = (
            (lambda p: Shard(1) if p.shape[1:] == (48,) else None) if how == "columns" else None
        )
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, shard_placement_fn=columns)
    optimizer = toys.adamw(model)
    scheduler, weights = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), {}
    for step in range(3):
        if step == 2:
            options = states.StateDictOptions(flatten_optimizer_state_dict=how == "flattened")
            own, theirs = states.get_state_dict(model, optimizer, options=options)
            theirs = optimizer.state_dict() if how == "unsharded" else theirs
            app = {"model": own, "optim": theirs, "schedule": scheduler.state_dict()}
            dcp.save({"app": app, "note": "mine"}, checkpoint_id=folder)
        model(toys.sentences(2, seed=step)).backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        weights[step + 1] = {
            name: (value if how == "unsharded" else value.full_tensor()).clone()
            for name, value in model.state_dict().items()
        }
    return weights


@pytest.mark.sweep
@pytest.mark.parametrize("how", ["rows", "columns", "flattened", "unsharded"])
def test_a_run_of_fsdp_resumes(tmp_path, how):
    weights = ranks.run(partial(train_with_torch, tmp_path, how), 3)[0]

    def resume(rank, placement):
        model, engine = saves.start(seed=1, placement=placement)
        loaded = engine.load(tmp_path)
        assert (loaded.step, loaded.extra) == (2, {"note": "mine"})
        toys.assert_same_tensors(dict(engine.state_dict()), weights[2])
        assert saves.step(model, engine).lr == pytest.approx(0.0081)
        torch.testing.assert_close(engine.state_dict(), weights[3], atol=2e-6, rtol=0)

    ranks.run(partial(resume, placement="shared"), 2)
    ranks.run(partial(resume, placement="partitioned"), 4)


@pytest.mark.medium
def test_a_damaged_dcp_checkpoint(tmp_path):
    weights = ranks.run(partial(train_with_torch, tmp_path / "good", "rows"), 2)[0]
    value = weights[2]["embedding.weight"][-1].numpy().tobytes()
    damages = [
        ("__1_0.distcp", lambda path: saves.flip_byte(path, path.read_bytes().index(value))),
        ("__1_0.distcp", lambda path: os.truncate(path, 5000)),
        ("__1_0.distcp", Path.unlink),
        (".metadata", lambda path: os.truncate(path, 5000)),
        (".metadata", Path.unlink),
    ]
    for number, (name, damage) in enumerate(damages):
        damage((folder := shutil.copytree(tmp_path / "good", tmp_path / str(number))) / name)
        for error in ranks.errors(lambda rank, folder=folder: saves.start()[1].load(folder), 2):
            assert isinstance(error, CheckpointError) and str(folder / name) in str(error)


def test_the_model_and_the_step_are_told_from_their_lookalikes(tmp_path):
    def work(rank):
        warnings.filterwarnings("ignore", "torch.distributed is")
        model, average = (torch.nn.Linear(3, 3) for _ in range(2))
        optimizer = torch.optim.Adam(model.parameters(), decoupled_weight_decay=True)
        for _ in range(3):
            model(torch.ones(3)).sum().backward(), optimizer.step()
        halves = {name: value.bfloat16() for name, value in model.state_dict().items()}
        state = {"ema_state": average.state_dict(), "net": halves, "best": {"step": -1}}
        state |= {"optimizer": optimizer.state_dict(), "loader": {"step": 777}}
        dcp.save(state, checkpoint_id=tmp_path / "run/checkpoint-3/state")
        dcp.save({"a": halves, "b": average.state_dict()}, checkpoint_id=tmp_path / "two")

        engine = shoal.Engine(average, other := torch.optim.Adam(average.parameters()))
        assert engine.load(tmp_path / "run/checkpoint-3/state").step == 3
        assert torch.equal(average.weight, halves["weight"].float())
        assert other.param_groups[0]["decoupled_weight_decay"]
        for folder, words in (("two", "several models"), ("run", "checkpoint-3/state")):
            with pytest.raises(CheckpointError, match=words):
                engine.load(tmp_path / folder)
        with pytest.raises(CheckpointError, match="It lacks 'optimizer Adamax'"):
            engine = shoal.Engine(model, torch.optim.Adamax(model.parameters()))
            engine.load(tmp_path / "run/checkpoint-3/state")
        (tmp_path / "weights").mkdir(), (tmp_path / "weights/model.safetensors").touch()
        with pytest.raises(CheckpointError, match=r"Engine\(init"):
            engine.load(tmp_path / "weights", weights_only=True)

    ranks.run(work, 1)
