"""Pipeline, MoE and universal checkpoints that the real DeepSpeed wrote on four ranks."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import shoal
from shoal import CheckpointError
from shoal.checkpoint import inspection
from shoal.checkpoint.export.exporter import export
from shoal.checkpoint.foreign import flat
from shoal.checkpoint.readers import open_checkpoint
from shoal.compat import deepspeed
from shoal.compat.deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from tests.saved import parallel_specimens as specimens
from tests.support import SAVED, ranks, saves

ROOT = SAVED / "deepspeed-parallel"
CASES = sorted(path.name for path in ROOT.iterdir())
MODELS = {
    "pipeline": specimens.Stack,
    "moe": specimens.Sparse,
    "dense": specimens.Dense,
    "both": specimens.SparseStack,
    "sliced": specimens.Wide,
}
# Without ZeRO or bf16, no file has the keys of the tied layers.
NAMELESS = "pipeline-0-fp32"
TIES = {"0": "tied_modules.embed", "2": "tied_modules.mix", "6": None}


def held(case, when):
    found = load_file(ROOT / case / "held.safetensors").items()
    return {name.removeprefix(f"{when}/"): v for name, v in found if name.startswith(when)}


def start(case, make_groups=specimens.make_groups):
    model = MODELS[case.split("-")[0]]()
    optimizer, scheduler = specimens.make_training(make_groups(model))
    config = shoal.Config(precision=case.split("-")[2])
    return model, shoal.Engine(model, optimizer, config, scheduler=scheduler)


def assert_follows(case, weights):
    """A step moves a weight by about 0.005. In bf16, the ranks' sums round differently."""
    for name, value in held(case, "later").items():
        limit = 1e-5 if "fp32" in case else 2e-3 if value.dtype == torch.float32 else 1e-2
        difference = (weights[name].float() - value.float()).abs().max()
        assert difference <= limit, (case, name, difference)


def resume(case, rank, size, make_groups=specimens.make_groups, folder=None):
    model, engine = start(case, make_groups)
    loaded = engine.load(folder or ROOT / case, rename=TIES if case == NAMELESS else None)
    assert (loaded.step, loaded.extra["epoch"]) == (3, 7)
    for step in (3, 4):
        engine.backward(model(specimens.batch_of(step, rank, size)))
        engine.step()
    assert_follows(case, engine.state_dict())


@pytest.mark.medium
def test_training_goes_on_as_it_did_under_deepspeed(placement):
    def work(rank):
        sys.modules["deepspeed"] = None
        for case in CASES:
            resume(case, rank, 3)

    ranks.run(work, 3)


def test_the_experts_may_be_in_groups_of_their_own():
    def split(model):
        groups = specimens.make_groups(model)
        experts = {p for name, p in model.named_parameters() if "deepspeed_experts" in name}
        dense = [g | {"params": [p for p in g["params"] if p not in experts]} for g in groups]
        own = [g | {"params": [p for p in g["params"] if p in experts]} for g in groups]
        return dense + [group | {"name": "ep_size_1", "moe": True} for group in own]

    ranks.run(lambda rank: [resume(c, rank, 2, split) for c in ("moe-0-fp32", "moe-1-fp32")], 2)


def test_stages_with_flat_master_weights(tmp_path):
    """Lays the optimizer out again as `FP16_Optimizer` does for a fused Adam."""
    folder = shutil.copytree(ROOT / NAMELESS, tmp_path / "run")
    stages = [
        ["tied_modules.embed.weight tied_modules.mix.weight 1.weight 3.weight", "1.bias"],
        ["tied_modules.mix.weight tied_modules.embed.weight 5.weight 7.weight 8.weight", "7.bias"],
    ]
    weights = held(NAMELESS, "saved")
    for path, groups in zip(sorted(folder.glob("*/mp_rank_*")), stages, strict=True):
        contents, masters, states = torch.load(path, weights_only=True), [], {}
        inner = contents["optimizer"]
        for number, (group, names) in enumerate(zip(inner["param_groups"], groups, strict=True)):
            masters.append(torch.cat([weights[name].flatten() for name in names.split()]))
            states[number], own = {"step": 3}, [inner["state"].get(i) for i in group["params"]]
            for moment in ("exp_avg", "exp_avg_sq"):
                arrays = [state[moment].flatten() if state else torch.zeros(25) for state in own]
                states[number][moment] = torch.cat(arrays)
            group["params"] = [number]
        saved = {"optimizer_state_dict": inner | {"state": states}, "fp32_groups_flat": masters}
        torch.save(contents | {"optimizer": saved}, path)
    ranks.run(lambda rank: resume(NAMELESS, rank, 1, folder=folder), 1)


def test_the_adapter_resumes():
    def work(rank):
        for case in ("pipeline-1-fp32", "moe-2-fp32-blocked", "dense-3-fp32-universal"):
            model = MODELS[case.split("-")[0]]()
            optimizer, scheduler = specimens.make_training(specimens.make_groups(model))
            config = {"train_batch_size": specimens.BATCH, "gradient_clipping": 0}
            engine, *_ = deepspeed.initialize(
                model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
            )
            assert engine.load_checkpoint(ROOT / case)[1]["epoch"] == 7
            assert (engine.global_steps, engine.global_samples) == (3, 3 * specimens.BATCH)
            for step in (3, 4):
                engine.backward(engine(specimens.batch_of(step, rank, 2)))
                engine.step()
            assert_follows(case, model.state_dict())

    ranks.run(work, 2)


def test_load_universal_passes_over_latest_until_shoal_has_saved(tmp_path):
    root = shutil.copytree(ROOT / "dense-2-fp32-universal", tmp_path / "run")
    (root / "global_step3").mkdir(), (root / "latest").write_text("global_step3")

    def work(rank):
        model = specimens.Dense()
        optimizer, scheduler = specimens.make_training(specimens.make_groups(model))
        config = {"train_batch_size": specimens.BATCH, "checkpoint": {"load_universal": True}}
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
        )
        assert engine.load_checkpoint(root)[0].endswith("global_step3_universal")
        engine.save_checkpoint(root, "newer")
        assert "newer" in engine.load_checkpoint(root)[0]

    ranks.run(work, 1)


@pytest.mark.filterwarnings("ignore:The checkpoint has no config")
@pytest.mark.parametrize("case", [case for case in CASES if case != NAMELESS])
def test_one_process_reads_the_weights_that_deepspeed_held(case, tmp_path):
    expected, found = held(case, "saved"), get_fp32_state_dict_from_zero_checkpoint(ROOT / case)
    assert found.keys() == expected.keys()
    export(ROOT / case, tmp_path, None, None, as_dcp=False)
    for name, value in [*found.items(), *load_file(tmp_path / "model.safetensors").items()]:
        assert value.to(expected[name].dtype).equal(expected[name]), name
    path, *rows = inspection.show(ROOT / case, None, with_tensors=False)
    assert "4-rank job" in rows[0] and "exp_avg_sq" in rows[3]
    assert inspection.verify(Path(path), 3) > sum(value.nbytes for value in found.values())


def test_an_optimizer_that_fits_other_parameters_is_refused():
    def reverse(model):
        return specimens.make_groups(model)[::-1]

    def work(rank):
        for case in (NAMELESS, "moe-0-fp32", "moe-0-bf16-unsplit"):
            with pytest.raises(CheckpointError, match="It lacks 'optimizer"):
                start(case, reverse)[1].load(ROOT / case, rename=TIES)

    ranks.run(work, 1)


def tag_of(root):
    return next(root.glob("global_step*"))


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("pipeline-0-fp32", "mp_rank_01_model_states.pt"),
        ("pipeline-0-fp32", "layer_07-model_states.pt"),
        ("pipeline-0-bf16", "bf16_zero_pp_rank_1_mp_rank_01_optim_states.pt"),
        ("pipeline-1-fp32", "layer_03-model_states.pt"),
        ("pipeline-1-fp32", "zero_pp_rank_0_mp_rank_01_optim_states.pt"),
        ("moe-0-fp32", "expp_rank_1_mp_rank_00_optim_states.pt"),
        ("moe-1-fp32", "layer_1_expert_3_mp_rank_00_model_states.pt"),
        ("moe-2-fp32-blocked", "zero_pp_rank_3_mp_rank_00_optim_states.pt"),
        ("dense-2-fp32-universal", "zero/optimizer_state.pt"),
        ("dense-2-fp32-universal", "zero/head.bias/step.pt"),
        ("dense-3-fp32-universal", "zero/head.bias/exp_avg.pt"),
    ],
)
def test_a_damaged_or_missing_file_is_named(case, name, tmp_path):
    folder = shutil.copytree(tag_of(ROOT / case), tmp_path / "tag")
    damages = [
        (
            lambda path: saves.flip_byte(path, path.read_bytes().index(b"\x80\x02") + 2),
            "has been altered",
        ),
        (lambda path: os.truncate(path, 300), "has been cut short"),
        (Path.unlink, "is missing"),
    ]
    for damage, words in damages:
        damage(folder / name)
        with pytest.raises(CheckpointError, match=f"{name} {words}"):
            inspection.verify(folder, None)


def test_a_parameters_name_cannot_lead_out_of_the_folder(tmp_path):
    folder = shutil.copytree(tag_of(ROOT / "dense-2-fp32-universal"), tmp_path / "tag")
    for name in ("..", "../../other"):
        contents = {"module": {}, "global_steps": 3, "param_shapes": [{name: (1,)}]}
        torch.save(contents, folder / "mp_rank_00_model_states.pt")
        with pytest.raises(CheckpointError, match="not one of its own files"):
            inspection.verify(folder, None)


def test_slices_of_a_pipeline_are_refused_with_the_way_out(tmp_path):
    folder = shutil.copytree(tag_of(ROOT / "pipeline-1-fp32"), tmp_path / "tag")
    for layer in folder.glob("layer_*"):  # As Megatron names them.
        layer.rename(folder / layer.name.replace("-", "-model_00-"))
    assert inspection.verify(folder, None)
    (folder / "layer_01-model_01-model_states.pt").touch()
    with pytest.raises(CheckpointError, match=r"tensor-parallel.*model_01.*ds_to_universal"):
        inspection.verify(folder, None)


def test_a_universal_pipeline_without_its_layers_lacks_only_what_was_not_trained(tmp_path):
    case = "pipeline-1-fp32-universal"
    ignore = shutil.ignore_patterns("layer_*")
    folder = shutil.copytree(tag_of(ROOT / case), tmp_path / "tag", ignore=ignore)
    with open_checkpoint(folder) as checkpoint:
        lacking = held(case, "saved").keys() - checkpoint.model.keys()
    assert lacking == {"1.shift", "7.shift", "5.weight", "5.bias"}
    with pytest.raises(CheckpointError, match=r"lacks.*1\.shift"):
        export(folder, tmp_path / "out", None, None, as_dcp=False)


def test_stages_that_differ_in_a_tied_module_are_reported(tmp_path):
    folder = shutil.copytree(tag_of(ROOT / "pipeline-1-fp32"), tmp_path / "tag")
    for path in folder.glob("zero_pp_rank_*_mp_rank_01_*"):  # The second stage of another run.
        other = tag_of(ROOT / "pipeline-1-bf16-wide") / f"bf16_{path.name}"
        shutil.copy(other, path)
    with pytest.warns(UserWarning, match=r"differ in 'tied_modules\.embed\.weight'"):
        found = get_fp32_state_dict_from_zero_checkpoint(folder)
    name = "tied_modules.embed.weight"
    assert found[name].equal(held("pipeline-1-fp32", "saved")[name])


def test_slices_that_the_converter_did_not_join_are_left_out(tmp_path):
    folder = shutil.copytree(tag_of(ROOT / "sliced-1-fp32-universal"), tmp_path / "tag")
    for path in folder.glob("mp_rank_*"):
        contents = torch.load(path, weights_only=True)
        contents["module"]["frozen.weight"] = torch.randn(3)
        torch.save(contents, path)
    with pytest.warns(UserWarning, match=r"'frozen\.weight' only as each tensor-parallel rank"):
        assert "frozen.weight" not in get_fp32_state_dict_from_zero_checkpoint(folder)


def test_sequence_parallelism_is_not_taken_for_slices(tmp_path):
    degrees = {"checkpoint_parallel_dimensions": {"pp_degree": 1, "tp_degree": 2}}
    contents = {"module": {"w": torch.ones(2)}, "global_steps": 3, "dp_world_size": 2} | degrees
    torch.save(contents | {"mp_world_size": 1}, tmp_path / "mp_rank_00_model_states.pt")
    assert get_fp32_state_dict_from_zero_checkpoint(tmp_path)["w"].tolist() == [1, 1]
    torch.save(contents | {"mp_world_size": 2}, tmp_path / "mp_rank_00_model_states.pt")
    with pytest.raises(CheckpointError, match="tensor-parallel"):
        get_fp32_state_dict_from_zero_checkpoint(tmp_path)


def test_an_optimizer_without_names_shows_that_a_layer_is_missing(tmp_path):
    folder = shutil.copytree(tag_of(ROOT / NAMELESS), tmp_path / "tag")
    assert inspection.verify(folder, None)
    for name in (
        "layer_03-model_states.pt",
        "layer_05-model_states.pt",
        "layer_08-model_states.pt",
    ):
        (folder / name).unlink()
    with pytest.warns(UserWarning, match=r"A layer's file may be missing.*\(5, 5\)"):
        inspection.verify(folder, None)
        with pytest.raises(CheckpointError, match="may be missing"):
            export(folder, tmp_path / "out", None, None, as_dcp=False)


def test_tensors_that_only_begin_alike_are_not_taken_for_a_tie(tmp_path):
    """As embeddings do, with a `padding_idx` of 0."""
    first = torch.zeros(3, flat.SAMPLE)
    second = first.index_fill(0, torch.tensor([2]), 1)
    contents = {"module": {"a": first, "b": second, "c": first.bfloat16()}, "global_steps": 0}
    torch.save(contents | {"dp_world_size": 1}, tmp_path / "mp_rank_00_model_states.pt")
    with open_checkpoint(tmp_path) as checkpoint:
        a, b, c = checkpoint.tensors.values()
        assert flat.rounds_to(a, c) and not flat.rounds_to(b, c)


def as_stages(folder, groups):
    """A pipeline of two stages in ZeRO stage 1. Each of its groups has a rate and some names."""
    folder.mkdir()
    for stage, own in enumerate(groups):
        shapes = [dict.fromkeys(names, (1,)) for _, names in own]
        rates = [rate for rate, _ in own]
        schedule = {"gamma": 0.5, "last_epoch": 1, "base_lrs": rates, "_last_lr": rates}
        contents = {"module": None, "global_steps": 1, "dp_world_size": 1, "mp_world_size": 2}
        contents |= {"param_shapes": shapes, "lr_scheduler": schedule}
        torch.save(contents, folder / f"mp_rank_0{stage}_model_states.pt")
        inner = [{"params": [number], "lr": rate} for number, rate in enumerate(rates)]
        optimizer = {
            "partition_count": 1,
            "base_optimizer_state": {"state": {}, "param_groups": inner},
            "single_partition_of_fp32_groups": [torch.full([len(s)], stage + 1.0) for s in shapes],
        }
        name = f"zero_pp_rank_0_mp_rank_0{stage}_optim_states.pt"
        torch.save({"optimizer_state_dict": optimizer}, folder / name)
        torch.save({"weight": torch.zeros(1)}, folder / f"layer_0{stage}-model_states.pt")
    return folder


def test_the_loss_functions_parameters_are_the_last_stages(tmp_path):
    groups = [[(0.1, [f"{stage}.weight", "loss_fn.scale"])] for stage in range(2)]
    found = get_fp32_state_dict_from_zero_checkpoint(as_stages(tmp_path / "tag", groups))
    assert found == {"0.weight": 1, "1.weight": 2, "loss_fn.scale": 2}


def test_a_scheduler_is_joined_from_stages_that_each_have_their_own_groups(tmp_path):
    folder = as_stages(tmp_path / "tag", [[(0.1, ["0.weight"])], [(0.2, ["1.weight"])]])

    def work(rank):
        model = torch.nn.ModuleList(torch.nn.RMSNorm(1) for _ in range(2))
        optimizer = torch.optim.SGD([{"params": each.parameters()} for each in model[::-1]])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        shoal.Engine(model, optimizer, scheduler=scheduler).load(folder)
        assert scheduler.base_lrs == [g["lr"] for g in optimizer.param_groups] == [0.2, 0.1]

    ranks.run(work, 1)


def test_a_universal_pipeline_does_not_give_later_stages_the_first_ones_settings():
    def work(rank):
        model = specimens.Stack()
        groups, last = specimens.make_groups(model), model.get_parameter("8.weight")
        groups[0]["params"] = [each for each in groups[0]["params"] if each is not last]
        optimizer = torch.optim.AdamW([*groups, {"params": [last], "lr": 0.5}])
        with pytest.warns(UserWarning, match="group 2 of AdamW keeps"):
            shoal.Engine(model, optimizer).load(ROOT / "pipeline-1-fp32-universal", strict=False)
        rates = [group["lr"] for group in optimizer.param_groups]
        assert rates == pytest.approx([0.01 * 0.8**3, 0.02 * 0.8**3, 0.5])

    ranks.run(work, 1)
