"""Writes the checkpoints in `deepspeed-parallel/` with the real DeepSpeed, after three steps.

Beside each are the weights that DeepSpeed held then, and those after two more steps. It needs the
`benchmark` extra, and a fixed hash seed, as DeepSpeed orders groups of experts by a set:

    PYTHONHASHSEED=0 torchrun --standalone --nproc-per-node 4 write_deepspeed_parallel.py [CASE...]
"""

import argparse
import json
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import deepspeed
import parallel_specimens as specimens
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology
from deepspeed.utils import groups, safe_get_full_fp32_param
from safetensors.torch import save_file

HALF = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
}
# A name gives the model, ZeRO's stage and the precision. The values are each MoE's `ep_size`.
CASES = {
    "pipeline-0-fp32": (),
    "pipeline-0-bf16": (),
    "pipeline-1-fp32": (),
    "pipeline-1-bf16-wide": (),
    "pipeline-1-fp32-universal": (),
    "moe-0-fp32": (2, 2),
    "moe-0-bf16-unsplit": (2, 2),
    "moe-1-fp32": (1, 2),
    "moe-2-fp32-blocked": (2, 4),
    "both-1-fp32": (2, 2),
    "sliced-1-fp32-universal": (),
    "dense-2-fp32-universal": (),
    "dense-3-fp32-universal": (),
}


def make_pipeline():
    layers = [
        TiedLayerSpec(key, make, forward_fn=function) if key else function or LayerSpec(make)
        for make, key, function in specimens.LAYERS
    ]
    return PipelineModule(layers, 2, loss_fn=specimens.loss_of, partition_method="uniform")


def make_mixture(ep_size):
    arguments = specimens.WIDTH, specimens.Shifted(), specimens.EXPERTS, ep_size
    return MoE(*arguments, capacity_factor=specimens.EXPERTS, min_capacity=0, use_rts=False)


def make_model(kind, mixtures):
    """Returns DeepSpeed's `mpu` too."""
    if kind == "pipeline":
        return make_pipeline(), None
    if kind == "both":
        layers = list(specimens.SparseStack(mixtures))
        return PipelineModule(
            layers, 2, loss_fn=specimens.loss_of, partition_method="uniform"
        ), None
    if kind == "sliced":
        grid = PipelineParallelGrid(PipeModelDataParallelTopology(num_pp=1, num_mp=2, num_dp=2))
        model = specimens.Wide()
        model.wide = ColumnParallel(model.wide, grid)
        return model, grid
    return specimens.Sparse(mixtures) if kind == "moe" else specimens.Dense(), None


class ColumnParallel(torch.nn.Module):
    def __init__(self, linear, grid):
        super().__init__()
        self.rank, self.group = grid.get_slice_parallel_rank(), grid.get_slice_parallel_group()
        self.weight = torch.nn.Parameter(linear.weight.detach().chunk(2)[self.rank].clone())

    def whole(self):
        slices = [torch.empty_like(self.weight) for _ in range(2)]
        dist.all_gather(slices, self.weight.detach(), self.group)
        slices[self.rank] = self.weight
        return torch.cat(slices)

    def forward(self, hidden):
        return hidden @ self.whole().T


def is_expert(name):
    return re.search(r"deepspeed_experts\.\d+$", name)


def global_name(model, name):
    def renumber(match):
        layer = model.get_submodule(match[1])
        first = groups._get_expert_parallel_rank(layer.expert_group_name) * layer.num_local_experts
        return f"{match[1]}{match[2]}{first + int(match[3])}"

    return re.sub(r"(.*)(\.deepspeed_moe.experts.deepspeed_experts.)(\d+)", renumber, name)


def weights_of(model):
    held = {name: value.clone() for name, value in model.state_dict().items()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        master = safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
        with deepspeed.zero.GatheredParameters([parameter]):
            held[name] = (parameter if master is None else master).detach().clone()
    if isinstance(model, specimens.Wide):
        held["wide.weight"] = model.wide.whole().detach()
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, {global_name(model, n): value for n, value in held.items()})
    return {name: value for part in parts for name, value in part.items()}


def start(case, folder):
    kind, stage, precision, *_ = case.split("-")
    torch.manual_seed(0)
    model, mpu = make_model(kind, [partial(make_mixture, size) for size in CASES[case]])
    torch.manual_seed(1 + dist.get_rank())  # An MoE starts with copies of one expert.
    for expert in (module for name, module in model.named_modules() if is_expert(name)):
        expert.reset_parameters()
    parameters = specimens.make_groups(model)
    if CASES[case] and "unsplit" not in case:
        parameters = split_params_into_different_moe_groups_for_optimizer(parameters)
    optimizer, scheduler = specimens.make_training(parameters)
    config = {
        "train_batch_size": specimens.BATCH,
        "gradient_accumulation_steps": 2 if isinstance(model, PipelineModule) else 1,
        "zero_optimization": {"stage": int(stage)},
        "gradient_clipping": 0,
        **HALF[precision],
        **({"data_types": {"grad_accum_dtype": "fp32"}} if "wide" in case else {}),
    }
    if "blocked" in case:  # Given as a file, so the checkpoint has only its path.
        text = json.dumps(config | {"use_data_before_expert_parallelism": True})
        (config := Path(f"{folder.name}-{dist.get_rank()}.json")).write_text(text)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=scheduler,
        mpu=mpu,
        config=str(config) if "blocked" in case else config,
    )
    if "blocked" in case:
        config.unlink()
    for name, expert in (each for each in model.named_modules() if is_expert(each[0])):
        expert.shift.add_(0.1 * int(global_name(model, name).rpartition(".")[2]))
    return model, engine


def train(engine, steps):
    for step in steps:
        if isinstance(engine.module, PipelineModule):
            tokens = specimens.batch_of(step, engine.grid.data_parallel_id, 2)
            engine.train_batch((half, half) for half in tokens.chunk(2))
        else:
            place = groups._get_data_parallel_rank(), engine.dp_world_size
            engine.backward(engine(specimens.batch_of(step, *place)))
            engine.step()


def convert(folder):
    source = folder / "global_step3"
    workers = {"num_extract_workers": 1, "num_merge_workers": 1}
    flags = {"keep_temp_folder": False, "strict": True, "inject_missing_state": False}
    paths = {"input_folder": str(source), "output_folder": f"{source}_universal"}
    ds_to_universal.main(argparse.Namespace(**workers, **flags, **paths))
    for layer in source.glob("layer_*"):  # The converter drops their buffers and frozen weights.
        shutil.copy(layer, paths["output_folder"])
    shutil.rmtree(source)
    (folder / "latest").unlink()


def write(case, folder):
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
    # DeepSpeed keeps the process groups of the last model in globals.
    groups.mpu = None
    for name, value in vars(groups).items():
        if name.startswith("_EXPERT") and isinstance(value, dict):
            value.clear()
    model, engine = start(case, folder)
    train(engine, range(3))
    info = {  # For the converter, as Megatron gives it.
        "pipeline_replicated_parameter_patterns": ["tied_modules"],
        "tp_replicated_parameter_patterns": ["embedding|head"] * ("sliced" in case),
    }
    state = {"epoch": 7} | ({"universal_checkpoint_info": info} if "universal" in case else {})
    engine.save_checkpoint(folder, client_state=state)
    held = {f"saved/{name}": value for name, value in weights_of(model).items()}
    train(engine, range(3, 5))
    held |= {f"later/{name}": value for name, value in weights_of(model).items()}
    if dist.get_rank() == 0:
        save_file(held, folder / "held.safetensors")
        (folder / "zero_to_fp32.py").unlink(missing_ok=True)
        if "universal" in case:
            convert(folder)


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    for case in sys.argv[1:] or CASES:
        write(case, Path(__file__).parent / "deepspeed-parallel" / case)
