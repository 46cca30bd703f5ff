"""Fused Adam, AdamW and SGD on flat shards.

One pass scales, clips, updates and rounds: on the CPU, and for Adam on an NVIDIA GPU. Elsewhere,
torch's fused kernels run.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from shoal import _native
from shoal._utils.tensors import in_memory_order
from shoal._utils.torch_internals import foreach_copy_
from shoal.optim import flat_ops
from shoal.optim.stores import Store
from shoal.optim.wrapper import (
    NATIVE_DTYPES,
    Group,
    OptimizerWrapper,
    Part,
    Shard,
    State,
    StateArray,
    master_dtype,
)

_ARRAY_NAMES = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}
# Shards of one group, step count and dtype, each with those two and its state arrays.
_Batch = list[tuple[Group, int, Shard, list[Tensor]]]


@dataclass
class _State:
    steps: int = 0
    arrays: dict[str, Any] = field(default_factory=dict)  # The store's, under torch's names.


@dataclass(frozen=True)
class _WholeArray:
    flat: Tensor

    def read_into(self, span: range, out: Tensor) -> None:
        out.copy_(self.flat[span.start : span.stop])


class FusedWrapper(OptimizerWrapper):
    @abstractmethod
    def array_names(self, group: Group) -> list[str]:
        """The names of the state arrays, in the order that the kernels take them."""

    @abstractmethod
    def _run_native(self, update: _native.Update, count: int, group: Group, steps: int) -> None:
        """Updates `count` elements on the CPU. `steps` counts the updates, including this one."""

    @abstractmethod
    def _run_in_torch(self, arrays: list[list[Tensor]], group: Group, steps: int) -> None:
        """`arrays` holds the lists of master weights, of gradients, and of each state array."""

    def applies_scale(self, device: torch.device) -> bool:
        return flat_ops.runs_natively(device)

    def state_arrays(self, group: Group) -> int:
        return len(self.array_names(group))

    def shard_state(self, parts: Mapping[nn.Parameter, Part], store: Store) -> None:
        self._states: dict[nn.Parameter, _State] = {}
        super().shard_state(parts, store)

    def take_state(self, parameter: nn.Parameter, whole: State) -> None:
        if (part := self._parts.get(parameter)) and (whole or parameter in self._states):
            arrays = {
                name: _WholeArray(in_memory_order(value.detach().to_dense(), part.like))
                for name, value in whole.items()
                if name in _ARRAY_NAMES and value is not None and not value.is_meta
            }
            steps = {"step": whole["step"]} if arrays and "step" in whole else {}
            self.replace_state({parameter: arrays | steps})

    def state_of(self, parameter: nn.Parameter) -> State:
        state = self._states.get(parameter)
        if not state or not state.steps:
            return {}
        span = self._parts[parameter].span
        arrays = {name: StateArray(self._store, each, span) for name, each in state.arrays.items()}
        return {"step": state.steps, **arrays}

    def replace_state(self, states: Mapping[nn.Parameter, State]) -> None:
        """Reads saved arrays into the existing ones, so the state is never in memory twice."""
        wanted = []
        for parameter, saved in states.items():
            state = self._states.setdefault(parameter, _State())
            names = [name for name, value in saved.items() if hasattr(value, "read_into")]
            state.steps = int(saved.get("step", bool(names)))
            size, dtype = len(self._parts[parameter].span), master_dtype(parameter.dtype)
            wanted.append((state, names, torch.empty(size, dtype=dtype, device="meta")))
        self._allocate_missing(wanted)
        arrays = [(p, name) for p in states for name in self._states[p].arrays]
        for number, part, (array,) in self._store.windows(
            [[self._states[parameter].arrays[name]] for parameter, name in arrays]
        ):
            parameter, name = arrays[number]
            if source := states[parameter].get(name):
                source.read_into(self._parts[parameter].span[part], array)
            else:
                array.zero_()

    def update(self, shards: Mapping[nn.Parameter, Shard], scale: float) -> None:
        work = [
            (group, shards[parameter], self._states.setdefault(parameter, _State()))
            for group, parameter in self.parameters()
            if parameter in shards
        ]
        self._allocate_missing(
            [(state, self.array_names(group), shard.master) for group, shard, state in work]
        )
        states = []
        for group, _, state in work:
            states.append([state.arrays[name] for name in self.array_names(group)])
            state.steps += bool(states[-1])
        batches: dict[object, _Batch] = defaultdict(list)
        for number, part, arrays in self._store.windows(states):
            group, shard, state = work[number]
            if not flat_ops.is_native(shard.master):
                key = id(group), state.steps, shard.weight.dtype
                batches[key].append((group, state.steps, shard, arrays))
                continue
            master, weight, gradient = shard.master, shard.weight, shard.gradient
            if part.stop is not None:  # Slicing takes longer than a small parameter's update.
                master, weight, gradient = master[part], weight[part], gradient[part]
            update = _native.Update(
                NATIVE_DTYPES[weight.dtype],
                master.data_ptr(),
                weight.data_ptr(),
                gradient.data_ptr(),
                -scale if group.get("maximize") else scale,
                [array.data_ptr() for array in arrays],
            )
            self._run_native(update, master.numel(), group, state.steps)
        for batch in batches.values():
            self._update_together(batch, scale)

    @torch.no_grad()
    def _update_together(self, batch: _Batch, scale: float) -> None:
        assert scale == 1
        group, steps, first, _ = batch[0]
        rows = [(shard.master, shard.gradient, *arrays) for _, _, shard, arrays in batch]
        columns = [list(column) for column in zip(*rows, strict=True)]
        self._run_in_torch(columns, group, steps)
        if first.weight is not first.master:
            foreach_copy_([shard.weight for _, _, shard, _ in batch], columns[0])

    def _allocate_missing(self, wanted: list[tuple[_State, list[str], Tensor]]) -> None:
        missing = [
            (state, name, like)
            for state, names, like in wanted
            for name in names
            if name not in state.arrays
        ]
        zeros = self._store.allocate([like for _, _, like in missing])
        for (state, name, _), array in zip(missing, zeros, strict=True):
            state.arrays[name] = array


class AdamWrapper(FusedWrapper):
    @property
    def kind(self) -> str:
        return "AdamW" if self.optimizer.defaults["decoupled_weight_decay"] else "Adam"

    def array_names(self, group: Group) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group.get("amsgrad") else [])]

    def in_torch_form(self, state: State) -> State:
        return state and state | {"step": torch.tensor(float(state["step"]), device="cpu")}

    def applies_scale(self, device: torch.device) -> bool:
        return super().applies_scale(device) or bool(flat_ops.find_gpu_kernels(device))

    def _run_native(self, update: _native.Update, count: int, group: Group, steps: int) -> None:
        settings = _native.AdamSettings(**self._settings(group, steps))
        _native.adam(update, settings, count, torch.get_num_threads())

    def _update_together(self, batch: _Batch, scale: float) -> None:
        group, steps, first, _ = batch[0]
        if kernels := flat_ops.find_gpu_kernels(first.master.device):
            rows = [(s.master, s.weight, s.gradient, *arrays) for _, _, s, arrays in batch]
            scale = -scale if group.get("maximize") else scale
            kernels.adam(rows, scale, **self._settings(group, steps))
        else:
            super()._update_together(batch, scale)

    def _run_in_torch(self, arrays: list[list[Tensor]], group: Group, steps: int) -> None:
        masters, gradients, exp_avgs, exp_avg_sqs, max_exp_avg_sqs = [*arrays, []][:5]
        counts = masters[0].new_full(
            (len(masters),), _correction_step(group, steps) - 1, dtype=torch.float32
        )
        settings: dict[str, Any] = self._numbers(group) | {"fused": True}
        for name in ("amsgrad", "decoupled_weight_decay", "maximize"):
            settings[name] = bool(group.get(name))
        adam(masters, gradients, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, list(counts), **settings)

    def _settings(self, group: Group, steps: int) -> dict[str, Any]:
        decoupled, step = bool(group["decoupled_weight_decay"]), _correction_step(group, steps)
        return self._numbers(group) | {"decoupled": decoupled, "step": step}

    def _numbers(self, group: Group) -> dict[str, float]:
        beta1, beta2 = map(float, group["betas"])
        return _floats(group, "lr", "eps", "weight_decay") | {"beta1": beta1, "beta2": beta2}


class SgdWrapper(FusedWrapper):
    def array_names(self, group: Group) -> list[str]:
        return ["momentum_buffer"] if group["momentum"] else []

    def in_torch_form(self, state: State) -> State:
        return {name: value for name, value in state.items() if name != "step"}

    def _run_native(self, update: _native.Update, count: int, group: Group, steps: int) -> None:
        numbers = _floats(group, "lr", "momentum", "dampening", "weight_decay")
        nesterov = bool(group["nesterov"])
        settings = _native.SgdSettings(**numbers, nesterov=nesterov, first_step=steps == 1)
        _native.sgd(update, settings, count, torch.get_num_threads())

    def _run_in_torch(self, arrays: list[list[Tensor]], group: Group, steps: int) -> None:
        masters, gradients, momenta = [*arrays, []][:3]
        settings: dict[str, Any] = _floats(group, "lr", "momentum", "dampening", "weight_decay")
        settings |= {name: bool(group[name]) for name in ("nesterov", "maximize")} | {"fused": True}
        if steps == 1:  # Torch does not dampen the first gradient.
            settings["dampening"] = 0.0
        sgd(masters, gradients, list(momenta), **settings)


def _correction_step(group: Group, steps: int) -> int:
    """Turns bias correction off with a step count so large that the correction is exactly 1."""
    return steps if group.get("bias_correction", True) else 1 << 50


def _floats(group: Group, *names: str) -> dict[str, float]:
    return {name: float(group[name]) for name in names}
