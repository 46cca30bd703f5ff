"""The options of `save` and `load`, and checkpoints that do not fit."""

import argparse
import os
from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import shoal
from shoal import CheckpointError
from shoal.comm.backend.endpoint import Endpoint
from shoal.comm.control.group import ControlGroup
from tests.saved.specimen import (
    Specimen,
    add_what_format_2_saves,
    inputs,
    make_optimizer,
    make_scheduler,
)
from tests.support import SAVED, ranks, saves, toys
from tests.support.toys import Net


def with_parts(*names):
    """A model with these layers, whose names alone differ."""
    layers = OrderedDict((name, nn.Linear(7, 7)) for name in names)
    model = nn.Sequential(layers)
    model.register_forward_pre_hook(lambda _, given: given[0].float() / 50)
    model.register_forward_hook(lambda *call: call[2].square().mean())
    return model


def test_nothing_saved_yet_is_none_and_a_wrong_folder_is_an_error(tmp_path):
    saves.write(tmp_path / "outer" / "inner", steps=1)
    saves.latest(tmp_path / "outer" / "inner").rename(tmp_path / "outer" / "best")
    saves.write(tmp_path / "output" / "checkpoints", steps=1)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "manifest.json").write_text("{}")

    def work(rank):
        _, engine = saves.start()
        assert engine.load(tmp_path / "absent") is engine.load(tmp_path / "logs") is None
        for folder, options, words in [
            (tmp_path / "outer", {}, "folders in it: 'best'"),
            (tmp_path / "output", {}, "folders in it: 'checkpoints'"),
            (tmp_path / "logs", {"step": 3}, "no checkpoint of step 3. Nothing is saved there"),
            (tmp_path / "unknown", {"step": 3}, "No such file"),
            (tmp_path / "outer" / "best", {"step": 3}, "of step 1, not of step 3"),
            (tmp_path / "logs" / "manifest.json", {}, "is not a folder"),
            ("s3://bucket/run", {}, "path of a folder"),
        ]:
            with pytest.raises(CheckpointError, match=words):
                engine.load(folder, **options)
        assert engine.load(tmp_path / "outer" / "best").path == tmp_path / "outer" / "best"

    ranks.run(work, 2)


@pytest.mark.medium
def test_an_older_step_and_then_the_latest_checkpoint_is_the_one_that_counts(tmp_path):
    weights = saves.write(tmp_path, steps=4)
    saves.assert_resumes(tmp_path, weights, 4)
    saves.assert_resumes(tmp_path, weights, 2, step=2)

    def go_back(rank):
        model, engine = saves.start()
        with pytest.raises(CheckpointError, match=r"The saved steps are 1, 2, 3, 4\."):
            engine.load(tmp_path, step=9)
        assert engine.load(tmp_path, step=1).extra == {"number": 1}
        saves.step(model, engine)
        engine.save(tmp_path, keep=3)

    ranks.run(go_back, 2)
    assert saves.names_in(tmp_path) == ["step-00000002.5", "step-00000003.3", "step-00000004.4"]
    saves.assert_resumes(tmp_path, weights, 2)


def test_files_are_plain_safetensors_and_a_tied_weight_is_there_once(tmp_path, placement):
    weights = saves.write(tmp_path, steps=1, size=3)[1]
    tensors = saves.read_plainly(saves.latest(tmp_path))
    del weights["head.weight"]
    stored = {key[6:]: value for key, value in tensors.items() if key.startswith("model/")}
    torch.testing.assert_close(stored, dict(weights), atol=0, rtol=0)
    assert saves.names_in(saves.latest(tmp_path)) == [
        "manifest.json",
        *(f"rank-0000{rank}.safetensors" for rank in range(3)),
    ]


@pytest.mark.parametrize(
    "rename",
    [
        {"old.": "new."},
        {"old": "new", "ol": "no"},
        {"old.weight": "new.weight", "old.bias": "new.bias"},
        lambda name: name.replace("old.", "new."),
    ],
)
def test_rename_takes_the_optimizers_state_along(tmp_path, rename):
    weights = saves.write(tmp_path, model=partial(with_parts, "old", "older"))

    def resume(rank):
        model, engine = saves.start(partial(with_parts, "new", "older"), seed=1)
        with pytest.raises(CheckpointError, match=r"lacks 'new\.weight'.*lacks 'old\.weight'"):
            engine.load(tmp_path)
        with pytest.raises(CheckpointError, match="of both"):
            engine.load(tmp_path, rename={"old": "older"})
        engine.load(tmp_path, rename=rename)
        saves.step(model, engine)
        return engine.state_dict()

    renamed = {name.replace("old.", "new."): value for name, value in weights[3].items()}
    toys.assert_same_tensors(ranks.run(resume, 3)[0], renamed)


@pytest.mark.medium
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_what_only_one_side_has_is_reported_and_left_alone(tmp_path, placement, precision):
    weights = saves.write(tmp_path, model=partial(with_parts, "a", "b"), precision=precision)

    def resume(rank):
        model, engine = saves.start(partial(with_parts, "a", "c"), seed=1, precision=precision)
        saves.step(model, engine)
        before = engine.state_dict()
        loaded = engine.load(tmp_path, strict=False)
        assert (loaded.missing, loaded.unexpected) == (
            ["c.weight", "c.bias"],
            ["b.weight", "b.bias"],
        )
        expected = {name: weights[2].get(name, value) for name, value in before.items()}
        toys.assert_same_tensors(engine.state_dict(), expected)

    ranks.run(resume, 3)


def test_other_shapes_ties_optimizers_and_schedulers_are_refused_by_name(tmp_path):
    weights = saves.write(tmp_path, model=partial(Net, tied=False))

    def wider():
        model = Net(tied=False)
        model.head = nn.Linear(toys.WIDTH, 60, bias=False)
        return model

    def work(rank):
        _, engine = saves.start(wider)
        with pytest.raises(
            CheckpointError, match=r"'head.weight' has shape \(60, 48\).*\(53, 48\)"
        ):
            engine.load(tmp_path, strict=False)
        assert engine.load(tmp_path, rename={"head": None}, strict=False).missing == ["head.weight"]

        _, engine = saves.start()
        with pytest.raises(CheckpointError, match="one weight in the model, and differ"):
            engine.load(tmp_path)

        _, engine = saves.start(partial(Net, tied=False), toys.sgd)
        with pytest.raises(CheckpointError, match=r"'optimizer SGD'.*lacks 'optimizer AdamW'"):
            engine.load(tmp_path)

        model = Net(tied=False)
        optimizer = toys.adamw(model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
        loaded = shoal.Engine(model, optimizer, scheduler=scheduler).load(tmp_path, strict=False)
        assert loaded.missing == ["scheduler StepLR"] and scheduler.last_epoch == 0
        assert loaded.unexpected == ["scheduler ExponentialLR"]

        model = Net(tied=False)
        engine = shoal.Engine(model, toys.adamw(model.blocks))
        assert "optimizer state of head.weight" in engine.load(tmp_path, strict=False).unexpected

        evaluator = shoal.Engine(Net(tied=False))
        assert evaluator.load(tmp_path).unexpected == []
        toys.assert_same_tensors(evaluator.state_dict(), weights[2])

    ranks.run(work, 2)


def test_groups_take_the_settings_that_their_parameters_had(tmp_path):
    def work(rank):
        model = with_parts("a", "b")
        groups = [{"params": layer.parameters()} for layer in model]
        engine = shoal.Engine(model, optimizer := torch.optim.Adam(groups))
        for group, rate in zip(optimizer.param_groups, (0.1, 0.2), strict=True):
            group["lr"] = rate
        engine.save(tmp_path)
        model = with_parts("a", "b")
        optimizer = torch.optim.Adam([{"params": layer.parameters()} for layer in model[::-1]])
        shoal.Engine(model, optimizer).load(tmp_path)
        assert [group["lr"] for group in optimizer.param_groups] == [0.2, 0.1]
        model = with_parts("a", "b")
        with pytest.raises(CheckpointError, match="lacks 'settings of group 0 of Adam'"):
            shoal.Engine(model, torch.optim.Adam(model.parameters())).load(tmp_path)

    ranks.run(work, 2)


def test_weights_only_reads_none_of_the_optimizers_bytes(tmp_path, placement):
    weights = saves.write(tmp_path)
    save, extents = saves.latest(tmp_path), []

    def note(manifest):
        entries = (e for key, e in manifest["tensors"].items() if key.startswith("optimizer/"))
        extents.extend(piece for entry in entries for piece in entry["pieces"])

    saves.rewrite_manifest(save, note)

    def work(rank):
        model, engine = saves.start(optimizer=toys.sgd, seed=1)
        preadv, reads = os.preadv, []

        def spying(descriptor, buffers, offset):
            reads.append((os.readlink(f"/proc/self/fd/{descriptor}"), offset, len(buffers[0])))
            return preadv(descriptor, buffers, offset)

        os.preadv = spying
        assert engine.load(tmp_path, weights_only=True).step == 2 and engine.step_count == 0
        toys.assert_same_tensors(engine.state_dict(), weights[2])
        assert saves.step(model, engine).lr == 0.1
        return reads

    reads = [read for ours in ranks.run(work, 3) for read in ours]
    assert len(reads) > 20 and len(extents) > 20
    for piece in extents:
        start, stop = piece["offset"], piece["offset"] + 4 * piece["count"]
        file = f"{piece['file']}.safetensors"
        assert not any(f.endswith(file) and at < stop and start < at + n for f, at, n in reads)


@pytest.mark.sweep
@pytest.mark.parametrize("settings", [{"placement": "shared"}, *({"stage": s} for s in range(4))])
def test_a_load_makes_as_many_collectives_for_1000_parameters_as_for_10(tmp_path, settings):
    def work(rank):
        gather, launch, calls, counts = ControlGroup.all_gather, Endpoint.launch, [], []
        ControlGroup.all_gather = lambda *a, **k: calls.append("control") or gather(*a, **k)
        Endpoint.launch = lambda *given, **named: calls.append("call") or launch(*given, **named)
        for layers in (5, 500):
            build = partial(with_parts, *map(str, range(layers)))
            model, engine = saves.start(build, **{"placement": "partitioned"} | settings)
            saves.step(model, engine)
            engine.save(tmp_path / str(layers))
            control = engine._channel.control
            for group in control.process_groups:
                group.endpoint.fast_path.enabled = False  # So that every call is seen.
            calls.clear()
            engine.load(tmp_path / str(layers))
            counts.append(list(calls))
            engine.close()
        assert counts[0] == counts[1] and 0 < len(counts[0]) < 25

    ranks.run(work, 2, limit=120)


def test_a_load_outdates_graphs_of_the_old_weights(tmp_path, placement):
    saves.write(tmp_path)

    def work(rank):
        model, engine = saves.start()
        loss = model(toys.sentences(2))
        engine.load(tmp_path)
        with pytest.raises(RuntimeError, match=r"modified|before"):
            engine.backward(loss)

    ranks.run(work, 2)


class Tagged(nn.Linear):
    tag = "new"

    def get_extra_state(self):
        return {"tag": self.tag}

    def set_extra_state(self, state):
        self.tag = state["tag"].lower()


@pytest.mark.cpu_only  # The simulated accelerator has no sparse tensors.
def test_a_modules_own_state_goes_along_and_one_that_refuses_it_changes_nothing(tmp_path):
    def work(rank):
        def build():
            model = nn.Sequential(Tagged(3, 3), nn.BatchNorm1d(3), Tagged(3, 3))
            model.register_buffer("graph", torch.randn(3, 3).relu().to_sparse())
            return model

        model, engine = saves.start(build)
        engine.backward(model(torch.randn(5, 3)).sum())
        engine.step()
        model[0].tag = model[2].tag = "TRAINED"
        engine.save(tmp_path / "good")
        model[2].tag = None
        engine.save(tmp_path / "bad")

        other, engine = saves.start(build, seed=1)
        with pytest.raises(CheckpointError, match=r"refused its state.*AttributeError"):
            engine.load(tmp_path / "bad")
        assert other[0].tag == "new" and engine._optimizers.schedulers[0].last_epoch == 0
        engine.load(tmp_path / "good")
        assert other[0].tag == other[2].tag == "trained"
        torch.testing.assert_close(list(other.buffers()), list(model.buffers()), atol=0, rtol=0)

    ranks.run(work, 2)


def test_compiled_and_plain_models_share_checkpoints(tmp_path):
    weights = saves.write(tmp_path)

    def work(rank):
        _, engine = saves.start(lambda: torch.compile(Net(), backend="eager"))
        engine.load(tmp_path)
        engine.save(tmp_path)

    ranks.run(work, 1)
    saves.assert_resumes(tmp_path, weights, 2)


def test_a_save_that_cannot_work_says_why_on_every_rank_and_the_run_continues(tmp_path):
    (tmp_path / "file").touch()

    def work(rank):
        model, engine = saves.start()
        folder, endless = tmp_path / "run", []
        endless.append(endless)
        for where, options, words in [
            (folder, {"extra": {"args": argparse.FileType()}}, "extra/args cannot.*FileType"),
            (folder, {"extra": {torch.ones(1): 1}}, "a key is a tensor"),
            (folder, {"extra": np.ma.array([1], mask=[1])}, "MaskedArray"),
            (folder / "step-00000001.1", {}, "itself a checkpoint"),
            (folder, {"extra": endless}, "holds itself"),
            (folder, {"keep": 0}, "keep must be"),
            (tmp_path / "file" / "run", {}, "a file is in the way"),
            (tmp_path / str(rank), {}, "file system that all hosts share"),
        ]:
            with pytest.raises(shoal.ShoalError, match=words):
                engine.save(where, **options)
        saves.step(model, engine)
        engine.save(folder)
        with pytest.raises(CheckpointError, match="Another engine, with another model"):
            saves.start(partial(with_parts, "a"))[1].save(folder)

    ranks.run(work, 2)
    assert saves.names_in(tmp_path / "run") == ["step-00000001.1"]
    assert saves.names_in(tmp_path / "0") == []


def test_saving_from_rank_0_alone_is_an_error_and_no_hang(tmp_path, placement):
    def work(rank):
        model, engine = saves.start()
        if rank == 0:
            engine.save(tmp_path)
        toys.take_step(model, engine)

    for error in ranks.errors(work, 2):
        assert "rank 0: save()" in str(error) and "Every rank must make these calls" in str(error)


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_keeps_loading(version):
    expected = saves.load_file(f"{SAVED}/format-{version}/expected.safetensors")

    def work(rank):
        model = Specimen(width=23)
        optimizer = make_optimizer(model)
        temperature = add_what_format_2_saves(model, optimizer) if version > 1 else None
        config = shoal.Config(precision="fp16")
        engine = shoal.Engine(model, optimizer, config, scheduler=make_scheduler(optimizer))
        engine._loader.warn_of_changes = lambda: None  # This may be another CPU.
        loaded = engine.load(
            f"{SAVED}/format-{version}/step-00000003.1"
        )  # Its parent would be leased.
        assert (loaded.step, loaded.extra["note"]) == (3, {1: ("a", b"b", float("inf"))})
        actual = {f"saved/{name}": value for name, value in engine.state_dict().items()}
        actual["drawn"], actual["best"] = torch.rand(3), loaded.extra["best"]
        if version > 1:
            actual |= {"temperature": temperature.detach().clone(), "passes": model.passes}
        actual["next batch"] = torch.cat(list(next(engine.batches(range(20), 4, 4))))
        engine.backward(sum(p.float().sum() for p in model.parameters()) / 1024)
        stats = engine.step()
        actual["stats"] = torch.tensor([stats.step, stats.lr, stats.loss_scale])
        actual |= {f"stepped/{name}": value for name, value in engine.state_dict().items()}
        assert torch.isfinite(model(inputs(0)))
        return actual

    tolerance = 2e-7 if ranks.SIMULATED else 1e-7  # Torch's Adam rounds differently.
    torch.testing.assert_close(ranks.run(work, 1)[0], expected, atol=tolerance, rtol=0)
