"""The state of a run that no rank shards, which the ranks that are left give to all others."""

from dataclasses import fields
from typing import Any

from shoal.checkpoint.engine_state import EngineState, settings_in, without_code
from shoal.checkpoint.format.generators import pack_generators, unpack_generators
from shoal.checkpoint.load.loader import read_position
from shoal.data import seeds
from shoal.engine.final_gradient import FinalGradient

_SCALE = "value", "good_steps", "overflows"


def read_run_state(state: EngineState, steps: int, final: FinalGradient | None) -> dict[str, Any]:
    """`final` is the gradient, if that is committed."""
    optimizers, buffers = state.optimizers, state.buffer_ids()
    return {
        "steps": steps,
        "final": final and {f.name: getattr(final, f.name) for f in fields(final)[1:]},
        "schedule_steps": optimizers.schedule_steps,
        "shared": [wrapper.shared_state() for wrapper in optimizers.wrappers],
        "updated buffers": state.model.buffers.updated_outside_state_dict(),
        "own": [wrapper.extra_state() for wrapper in optimizers.wrappers],
        "groups": list(map(settings_in, optimizers.groups)),
        "schedulers": [without_code(each.state_dict()) for each in optimizers.schedulers],
        "modules": {k: v for k, v in state.other_state().items() if id(v) not in buffers},
        "loss_scale": [getattr(state.loss_scale, name) for name in _SCALE],
        "position": state.position.export(),
        "generators": pack_generators(),
    }


def write_run_state(state: EngineState, run: dict[str, Any], is_joining: bool) -> None:
    """A rank that has trained has most of it in the script's own objects."""
    optimizers = state.optimizers
    optimizers.schedule_steps = run["schedule_steps"]
    state.model.restore_buffers(run["updated buffers"])
    for wrapper, shared, own in zip(optimizers.wrappers, run["shared"], run["own"], strict=True):
        wrapper.load_extra_state(own if is_joining else {})
        wrapper.replace_shared_state(shared)
    if not is_joining:
        return
    for group, settings in zip(optimizers.groups, run["groups"], strict=True):
        group.update(settings)
    for scheduler, saved in zip(optimizers.schedulers, run["schedulers"], strict=True):
        scheduler.load_state_dict(saved)
    if run["modules"]:
        state.model.module.load_state_dict(run["modules"], strict=False)
    vars(state.loss_scale).update(zip(_SCALE, run["loss_scale"], strict=True))
    state.position.adopt(*map(read_position, run["position"]))
    seeds.set_generator_states(unpack_generators(run["generators"]))
