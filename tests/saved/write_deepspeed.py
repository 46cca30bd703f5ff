"""Writes the checkpoints in `deepspeed/` with the real DeepSpeed, and what DeepSpeed held then.

It needs the `benchmark` extra:  torchrun --standalone --nproc-per-node 3 write_deepspeed.py
"""

import argparse
import shutil
from pathlib import Path

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import save_file
from specimen import Specimen, inputs, make_optimizer, make_scheduler

HALF = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 7}},
}
OWN_ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}}}
# The stage, the precision, more settings of ZeRO, and more of the rest.
CASES = {
    "stage0-fp32": (0, "fp32", {}, {}),
    "stage0-bf16": (0, "bf16", {}, {}),
    "stage0-fp16-fused": (0, "fp16", {}, OWN_ADAM),
    "stage1-fp32": (1, "fp32", {}, {}),
    "stage1-bf16-wide": (1, "bf16", {}, {"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage2-fp16": (2, "fp16", {"round_robin_gradients": True}, {}),
    "stage2-fp32-elastic": (2, "fp32", {"elastic_checkpoint": True}, {}),
    "stage2-bf16-fused": (2, "bf16", {}, OWN_ADAM),
    "stage3-fp32": (3, "fp32", {"sub_group_size": 10}, {}),
    "stage3-bf16-fused": (3, "bf16", {}, OWN_ADAM),
}
MOMENTS = ("exp_avg", "exp_avg_sq")


def held_by_zero(engine, model):
    held = {}
    if engine.zero_optimization_stage() < 3:  # Its accessors know only the first group's moments.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            held[name] = safe_get_full_fp32_param(parameter)
            held |= {f"{name}/{m}": safe_get_full_optimizer_state(parameter, m) for m in MOMENTS}
    return held


def held_in_stage_0(engine, model):
    """DeepSpeed has no accessors here, so this reads its optimizer."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    wrapper, held = engine.optimizer, {}
    inner = getattr(wrapper, "optimizer", wrapper)
    members = getattr(wrapper, "fp16_groups", [group["params"] for group in inner.param_groups])
    for parameters, group in zip(members, inner.param_groups, strict=True):
        for suffix in ("", *MOMENTS):
            arrays = [
                inner.state.get(p, {}).get(suffix, torch.zeros_like(p)) if suffix else p
                for p in group["params"]
            ]
            flat = torch.cat([array.flatten() for array in arrays])
            for p, values in zip(
                parameters, flat.split([p.numel() for p in parameters]), strict=True
            ):
                if p.requires_grad:
                    held[f"{names[p]}/{suffix}".rstrip("/")] = values.view(p.shape)
    return held


def write(folder, stage, precision, zero, rest):
    torch.manual_seed(0)
    model = Specimen()
    optimizer = None if "optimizer" in rest else make_optimizer(model)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": stage, **zero},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
        **HALF[precision],
        **rest,
    }
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        model_parameters=None if optimizer else [p for p in model.parameters() if p.requires_grad],
        lr_scheduler=optimizer and make_scheduler(optimizer),
        config=config,
    )
    for step in range(3):
        engine.backward(engine(inputs(10 * step + engine.global_rank)))
        engine.step()
    client_state = {"epoch": 7, "args": argparse.Namespace(lr=0.5), "best": torch.arange(3)}
    engine.save_checkpoint(folder, client_state=client_state)
    held = (held_by_zero if stage else held_in_stage_0)(engine, model)
    with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=stage == 3):
        held = model.state_dict() | held
        held["head.weight"] = held["embedding.weight"]
        held = {name: value.detach().contiguous().clone() for name, value in held.items()}
    if engine.global_rank == 0:
        save_file(held, folder / "held.safetensors")
        (folder / "zero_to_fp32.py").unlink(missing_ok=True)


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    # It asks for fp16 instructions, though torch computes in fp16 on any CPU.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    root = Path(__file__).parent / "deepspeed"
    if torch.distributed.get_rank() == 0:
        shutil.rmtree(root, ignore_errors=True)
    for name, case in CASES.items():
        write(root / name, *case)
