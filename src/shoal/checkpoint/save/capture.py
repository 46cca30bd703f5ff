"""Lists what one rank writes: its parts of the tensors, and its share of the plain state."""

import dataclasses
from datetime import UTC, datetime
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal.checkpoint.engine_state import EngineState, settings_in, shared_state, without_code
from shoal.checkpoint.format.generators import pack_generators
from shoal.checkpoint.format.manifest import Json
from shoal.checkpoint.format.slices import Chunks, as_boxes
from shoal.checkpoint.format.tensor_files import Part
from shoal.checkpoint.format.values import encode, name_dtype, refer_to
from shoal.errors import CheckpointError
from shoal.hf import description
from shoal.hf.models import plain_name
from shoal.optim.rule import Rule, StateArray, master_dtype
from shoal.sharding.layout.buckets import Spec

_OF_SCALE = ("value", "good_steps", "overflows")


class Capture:
    """Its parts are views of the run's own memory, and last until that changes."""

    def __init__(self, run: EngineState, step: int, extra: Any, with_frozen: bool) -> None:
        self._left_out: list[str] = []
        self._run, self._leads = run, run.channel.rank == 0
        self._parts: dict[str, Part] = {}
        self._keys: dict[int, tuple[str, Tensor]] = {}  # By the id of a tensor that is kept whole.
        model, masters = self._capture_weights(with_frozen)
        self.state: Json = {
            "optimizer_state": self._capture_optimizer_state(),
            "generators": self._encode(pack_generators(), f"generators/{run.channel.rank}"),
        }
        if self._leads:
            self.state |= self._capture_common(model, extra) | {"step": step, "masters": masters}

    @property
    def parts(self) -> list[Part]:
        return list(self._parts.values())

    def _capture_weights(self, with_frozen: bool) -> tuple[Json, Json]:
        placement, model, masters = self._run.model.placement, Json(), Json()
        for index, spec in enumerate(self._run.model.specs):
            values, names = placement.read_part(index), self._run.names[index]
            if not with_frozen and not self._run.model.parameters[index].requires_grad:
                self._left_out += names
                continue
            key = f"model/{names[0]}"
            self._add(key, values.dtype, spec, placement.parts[index], partial(_alone, values))
            model |= dict.fromkeys(names, refer_to(key))
            if values.dtype != spec.dtype:
                masters |= dict.fromkeys(names, name_dtype(spec.dtype))
        return model, masters

    def _capture_optimizer_state(self) -> Json:
        run, states = self._run, {}
        for rule in run.optimizers.rules:
            for _, parameter in rule.held():
                index = run.indices[id(parameter)]
                part, spec = run.model.placement.parts[index], run.model.specs[index]
                name, arrays, plain = run.names[index][0], {}, {}
                for field, value in rule.state_of(parameter).items() if part else ():
                    if isinstance(value, StateArray):
                        arrays[field] = refer_to(key := f"optimizer/{name}/{field}")
                        dtype = master_dtype(spec.dtype)
                        self._add(key, dtype, spec, part, partial(value.read, part))
                    elif spec.is_split and getattr(value, "shape", None) == spec.shape:
                        arrays[field] = refer_to(key := f"optimizer/{name}/{field}")
                        self._add(key, value.dtype, spec, part, partial(_alone, value.flatten()))
                    else:
                        plain[field] = value
                begins = not any(runs[0].start for runs in spec.slicing.runs) and part.start == 0
                if (plain or arrays) and begins and spec.is_first_copy:
                    states[name] = self._encode(plain, f"optimizer/{name}") | arrays
        return states

    def _capture_common(self, model: Json, extra: Any) -> Json:
        run, scale = self._run, self._run.loss_scale
        others = {plain_name(name): value for name, value in run.other_state().items()}
        buffers = set(map(id, run.model.module.buffers()))
        earlier = run.model.buffers_to_save()

        def of_model(name: str, value: Any) -> Any:
            if id(value) in buffers:
                value = earlier.get(id(value), value).to_dense()
            return self._encode(value, f"model/{name}")

        outside = {
            spec.name: model.pop(spec.name)
            for spec in run.model.specs
            if spec.is_outside and spec.name in model
        }
        model |= {name: of_model(name, value) for name, value in others.items()}
        hidden = run.model.buffers.updated_outside_state_dict()
        # An engine with no optimizer may serve batches for which no step is ever taken.
        place = run.position.trained_place if run.optimizers.rules else run.position.place
        return {
            "time": datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
            "conditions": run.conditions,
            "model": model,
            "outside": outside,
            "other_buffers": {name: of_model(name, value) for name, value in hidden.items()},
            "left_out": self._left_out,
            "buffers": [name for name, value in others.items() if id(value) in buffers],
            "optimizers": list(map(self._describe_optimizer, run.optimizers.rules)),
            "schedulers": list(map(self._describe_scheduler, run.optimizers.schedulers)),
            "schedule_steps": run.optimizers.schedule_steps,
            "loss_scale": (
                {name: getattr(scale, name) for name in _OF_SCALE} if scale.is_dynamic else None
            ),
            "position": dataclasses.asdict(place),
            "hugging_face": description.describe(run.model.module),
            "extra": self._encode(extra, "extra"),
        }

    def _describe_optimizer(self, rule: Rule) -> Json:
        kind, groups = type(rule.optimizer), []
        for number, group in enumerate(rule.optimizer.param_groups):
            names = [self._run.names[index][0] for index in self._run.members(group)]
            settings = self._encode(settings_in(group), f"{kind.__name__}/group {number}")
            initial = self._encode(self._run.initial.of(group), f"{kind.__name__}/initial {number}")
            groups.append({"parameters": names, "settings": settings, "initial": initial})
        shared = self._encode(shared_state(rule), f"{kind.__name__}/state")
        own = self._encode(rule.own_entries(), f"{kind.__name__}/state_dict")
        return {"kind": rule.kind, "groups": groups, "shared": shared, "own": own}

    def _describe_scheduler(self, scheduler: Any) -> Json:
        kind = type(scheduler).__name__
        if not all(hasattr(scheduler, method) for method in ("state_dict", "load_state_dict")):
            raise CheckpointError(
                f"{kind} would start over after a load. Give it state_dict() and load_state_dict()."
            )
        state = self._encode(without_code(scheduler.state_dict()), kind)
        initial = self._encode(self._run.initial.of(scheduler), f"{kind}/initial")
        return {"kind": kind, "state": state, "initial": initial}

    def _encode(self, value: Any, path: str) -> Any:
        return encode(value, path, self._keep_whole)

    def _keep_whole(self, tensor: Tensor, path: str) -> str:
        if id(tensor) not in self._keys:
            key = path if path not in self._parts else f"{path}#{len(self._parts)}"
            flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
            if len(flat) == 1:  # It is contiguous whatever its stride, and then has no byte view.
                flat = flat.as_strided((1,), (1,))
            run, chunks = range(len(flat)), partial(_alone, flat)
            self._parts[key] = Part(key, flat.dtype, tuple(tensor.shape), run, chunks)
            self._keys[id(tensor)] = key, tensor
        return self._keys[id(tensor)][0]

    def _add(self, key: str, dtype: torch.dtype, spec: Spec, run: range, chunks: Chunks) -> None:
        """`run` is of this rank's parameter, which may be a slice of the tensor."""
        if spec.is_split and spec.is_first_copy:
            for box, own, selected in as_boxes(spec.slicing, run, chunks):
                part = Part(key, dtype, spec.full_shape, own, selected, box)
                self._parts[part.name] = part
        elif spec.is_first_copy and (run or (self._leads and 0 in spec.shape)):
            self._parts[key] = Part(key, dtype, spec.shape, run, chunks)


def _alone(values: Tensor) -> list[Tensor]:
    return [values]
