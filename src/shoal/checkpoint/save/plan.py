"""Lists what one rank writes: its shards of the tensors, and its state for the manifest."""

import dataclasses
from datetime import UTC, datetime
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal.checkpoint.engine_state import EngineState, settings_in, without_code
from shoal.checkpoint.format import quantized
from shoal.checkpoint.format.generators import pack_generators
from shoal.checkpoint.format.manifest import Json
from shoal.checkpoint.format.slices import Chunks, as_boxes
from shoal.checkpoint.format.tensor_files import WriteItem
from shoal.checkpoint.format.values import encode, name_dtype, refer_to
from shoal.checkpoint.save.holding import Holding, find_holding
from shoal.errors import CheckpointError
from shoal.hf import description
from shoal.hf.models import plain_name
from shoal.optim.wrapper import OptimizerWrapper, StateArray, master_dtype
from shoal.sharding.layout.buckets import ParameterSpec


class SavePlan:
    """Its items are views of the engine's memory, so they are valid only until that changes."""

    def __init__(
        self,
        engine: EngineState,
        step: int,
        extra: Any,
        with_frozen: bool,
        holding: Holding | None = None,
    ) -> None:
        """By default it has this rank's own `holding`."""
        self._holding = holding = holding or find_holding(engine)
        self._left_out: list[str] = []
        self._quantized = Json()  # By key.
        self._engine, self._is_rank_0 = engine, holding.rank == 0
        self._items: dict[str, WriteItem] = {}
        self._keys: dict[int, tuple[str, Tensor]] = {}  # Unsharded tensors, by their `id`.
        # Workers have the same weights here. Only DiLoCo's have their own optimizer state.
        worker = engine.mesh.workers.rank
        has_state = not worker or bool(engine.shards.diloco)
        model, masters = ({}, {}) if worker else self._plan_weights(with_frozen)
        prefix = f"optimizer {worker}" if worker else "optimizer"
        self._plan_methods()
        self.state: Json = {
            "worker": worker * has_state,
            "optimizer_state": self._plan_optimizer_state(prefix) if has_state else {},
            "generators": self._encode(pack_generators(), f"generators/{holding.rank}"),
        }
        if self._is_rank_0:
            self.state |= self._plan_common(model, extra) | {"step": step, "masters": masters}

    @property
    def items(self) -> list[WriteItem]:
        return list(self._items.values())

    def _plan_weights(self, with_frozen: bool) -> tuple[Json, Json]:
        holding, model, masters = self._holding, Json(), Json()
        for index, spec in enumerate(holding.specs):
            values, names = holding.weights[index], self._engine.names[index]
            if not with_frozen and not self._engine.model.parameters[index].requires_grad:
                self._left_out += names
                continue
            key, shard = f"model/{names[0]}", holding.spans[index]
            self._add_shard(key, values.dtype, spec, shard, _as_chunks(values))
            model |= dict.fromkeys(names, refer_to(key))
            if form := self._engine.quantized.get(index):
                self._quantized[key] = quantized.describe(form)
            if values.dtype != spec.dtype:
                masters |= dict.fromkeys(names, name_dtype(spec.dtype))
        return model, masters

    def _plan_methods(self) -> None:
        for method in self._engine.shards.methods:
            for name, index, size, start, values, copy, copies in method.parts():
                key = f"methods/{method.name}/{name}/{self._engine.names[index][0]}"
                if run := range(copy * size + start, copy * size + start + len(values)):
                    chunks = _as_chunks(values)
                    self._items[key] = WriteItem(key, values.dtype, (copies, size), run, chunks)

    def _plan_optimizer_state(self, prefix: str) -> Json:
        engine, holding, states = self._engine, self._holding, {}
        for wrapper in engine.optimizers.wrappers:
            for _, parameter in wrapper.parameters():
                index = engine.indices[id(parameter)]
                shard, spec = holding.spans[index], holding.specs[index]
                name, arrays, plain = engine.names[index][0], {}, {}
                if index in engine.shards.owners:
                    if whole := holding.states[index]:
                        states[name] = self._encode(whole, f"{prefix}/{name}")
                    continue
                for field, value in holding.states.get(index, {}).items() if shard else ():
                    if isinstance(value, StateArray):
                        arrays[field] = refer_to(key := f"{prefix}/{name}/{field}")
                        dtype = master_dtype(spec.dtype)
                        self._add_shard(key, dtype, spec, shard, partial(value.read, shard))
                    elif spec.is_sliced and getattr(value, "shape", None) == spec.shape:
                        arrays[field] = refer_to(key := f"{prefix}/{name}/{field}")
                        self._add_shard(key, value.dtype, spec, shard, _as_chunks(value))
                    else:
                        plain[field] = value
                is_first = shard.start == 0 and not any(runs[0].start for runs in spec.slicing.runs)
                if (plain or arrays) and is_first and spec.is_first_copy:
                    states[name] = self._encode(plain, f"{prefix}/{name}") | arrays
        return states

    def _plan_common(self, model: Json, extra: Any) -> Json:
        engine, scale = self._engine, self._engine.loss_scale
        others = {plain_name(name): value for name, value in engine.other_state().items()}
        buffers = engine.buffer_ids()
        earlier = engine.model.buffers_to_save()

        def encode_entry(name: str, value: Any) -> Any:
            if id(value) in buffers:
                value = earlier.get(id(value), value).to_dense()
            return self._encode(value, f"model/{name}")

        outside = {
            spec.name: model.pop(spec.name)
            for spec in engine.model.specs
            if spec.is_outside and spec.name in model
        }
        model |= {name: encode_entry(name, value) for name, value in others.items()}
        updated = engine.model.buffers.updated_outside_state_dict()
        scale_state = {name: getattr(scale, name) for name in ("value", "good_steps", "overflows")}
        # An engine with no optimizer may serve batches for which no step is ever taken.
        position = engine.position
        place = position.trained_state if engine.optimizers.wrappers else position.state
        return {
            "time": datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
            "conditions": engine.conditions,
            "model": model,
            "outside": outside,
            "other_buffers": {name: encode_entry(name, value) for name, value in updated.items()},
            "left_out": self._left_out,
            "quantized": self._quantized,
            "methods": {method.name: method.count for method in engine.shards.methods},
            "buffers": [name for name, value in others.items() if id(value) in buffers],
            "optimizers": list(map(self._describe_optimizer, engine.optimizers.wrappers)),
            "schedulers": list(map(self._describe_scheduler, engine.optimizers.schedulers)),
            "schedule_steps": engine.optimizers.schedule_steps,
            "loss_scale": scale_state if scale.is_dynamic else None,
            "position": dataclasses.asdict(place),
            "hugging_face": description.describe(engine.model.module),
            "extra": self._encode(extra, "extra"),
        }

    def _describe_optimizer(self, wrapper: OptimizerWrapper) -> Json:
        kind, groups = type(wrapper.optimizer).__name__, []
        for number, group in enumerate(wrapper.optimizer.param_groups):
            names = [self._engine.names[index][0] for index in self._engine.members(group)]
            settings = self._encode(settings_in(group), f"{kind}/group {number}")
            initial = self._encode(self._engine.initial.of(group), f"{kind}/initial {number}")
            groups.append({"parameters": names, "settings": settings, "initial": initial})
        shared = self._encode(wrapper.shared_state(), f"{kind}/state")
        own = self._encode(wrapper.extra_state(), f"{kind}/state_dict")
        return {"kind": wrapper.kind, "groups": groups, "shared": shared, "own": own}

    def _describe_scheduler(self, scheduler: Any) -> Json:
        kind = type(scheduler).__name__
        if not all(hasattr(scheduler, method) for method in ("state_dict", "load_state_dict")):
            raise CheckpointError(
                f"{kind} would start over after a load. Give it state_dict() and load_state_dict()."
            )
        state = self._encode(without_code(scheduler.state_dict()), kind)
        initial = self._encode(self._engine.initial.of(scheduler), f"{kind}/initial")
        return {"kind": kind, "state": state, "initial": initial}

    def _encode(self, value: Any, path: str) -> Any:
        return encode(value, path, self._add_unsharded)

    def _add_unsharded(self, tensor: Tensor, path: str) -> str:
        if id(tensor) not in self._keys:
            key = path if path not in self._items else f"{path}#{len(self._items)}"
            flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
            if len(flat) == 1:  # It counts as contiguous with any stride, but a byte view needs 1.
                flat = flat.as_strided((1,), (1,))
            shape, run = tuple(tensor.shape), range(len(flat))
            self._items[key] = WriteItem(key, flat.dtype, shape, run, _as_chunks(flat))
            self._keys[id(tensor)] = key, tensor
        return self._keys[id(tensor)][0]

    def _add_shard(
        self, key: str, dtype: torch.dtype, spec: ParameterSpec, run: range, chunks: Chunks
    ) -> None:
        """`run` counts within this rank's parameter, which may be a slice of the full tensor."""
        if spec.is_permuted:
            chunks = partial(_in_row_major_order, spec, chunks)
        if spec.shape != spec.full_shape and spec.is_first_copy:
            for box, own, selected in as_boxes(spec.slicing, run, chunks):
                item = WriteItem(key, dtype, spec.full_shape, own, selected, box)
                self._items[item.name] = item
        elif spec.is_first_copy and (run or (self._is_rank_0 and 0 in spec.shape)):
            self._items[key] = WriteItem(key, dtype, spec.shape, run, chunks)


def _as_chunks(values: Tensor) -> Chunks:
    flat = values.flatten()
    return lambda: [flat]


def _in_row_major_order(spec: ParameterSpec, chunks: Chunks) -> list[Tensor]:
    return [spec.shaped(torch.cat([chunk.clone() for chunk in chunks()])).flatten()]
