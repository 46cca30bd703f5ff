"""Fused Adam, AdamW and SGD on flat shards.

One pass scales, clips, updates and rounds: on the CPU, and for Adam on an NVIDIA GPU. Elsewhere,
torch's fused kernels run.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from shoal import _native
from shoal._native import STATE_BLOCK, StateFormat
from shoal._utils.tensors import in_memory_order
from shoal._utils.torch_internals import foreach_copy_
from shoal.optim import flat_ops, state_formats
from shoal.optim.state_formats import StoredArray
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

_IN_MEMORY = nullcontext()
SIGNED = {"exp_avg", "momentum_buffer"}
ARRAY_NAMES = {*SIGNED, "exp_avg_sq", "max_exp_avg_sq"}


class SharedShard(Protocol):
    """The place of a shard's state in shared memory, where it outlives this rank."""

    def array(self, name: str, form: StateFormat) -> StoredArray: ...
    def keep_journal(self, update: _native.Update) -> None: ...


@dataclass
class FusedState:
    """That of one shard."""

    steps: int = 0
    arrays: dict[str, StoredArray] = field(default_factory=dict)  # Under torch's names.
    shared: SharedShard | None = None


class _Row(NamedTuple):
    """A shard for an accelerator's kernels, with its state arrays and their codes."""

    shard: Shard
    arrays: list[StoredArray]
    codes: list[Tensor]


Work = Sequence[tuple[Group, Shard, FusedState]]


@dataclass(frozen=True)
class _WholeArray:
    flat: Tensor

    def read_into(self, span: range, out: Tensor) -> None:
        out.copy_(self.flat[span.start : span.stop])


class FusedWrapper(OptimizerWrapper):
    join: Callable[[], None] | None = None  # For a thread that updates the state between steps.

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
        self._states: dict[nn.Parameter, FusedState] = {}
        self._shared: Mapping[nn.Parameter, SharedShard] = {}
        self.edits = 0  # How often any state has been replaced.
        super().shard_state(parts, store)

    def take_state(self, parameter: nn.Parameter, whole: State) -> None:
        if (part := self._parts.get(parameter)) and (whole or parameter in self._states):
            arrays = {
                name: _WholeArray(in_memory_order(value.detach().to_dense(), part.like))
                for name, value in whole.items()
                if name in ARRAY_NAMES and value is not None and not value.is_meta
            }
            steps = {"step": whole["step"]} if arrays and "step" in whole else {}
            self.replace_state({parameter: arrays | steps})

    def state_of(self, parameter: nn.Parameter) -> State:
        if self.join:
            self.join()
        state = self._states.get(parameter)
        if not state or not state.steps:
            return {}
        span = self._parts[parameter].span
        arrays = {name: StateArray(self._store, each, span) for name, each in state.arrays.items()}
        return {"step": state.steps, **arrays}

    def replace_state(self, states: Mapping[nn.Parameter, State]) -> None:
        """Reads saved arrays into the existing ones, so the state is never in memory twice."""
        if self.join:
            self.join()
        wanted = []
        self.edits += 1
        for parameter, saved in states.items():
            state = self.fused_state(parameter)
            names = [name for name, value in saved.items() if hasattr(value, "read_into")]
            state.steps = int(saved.get("step", bool(names)))
            size, dtype = len(self._parts[parameter].span), master_dtype(parameter.dtype)
            wanted.append((state, names, torch.empty(size, dtype=dtype, device="meta")))
        self.allocate_missing(wanted)
        arrays = [(p, name, each) for p in states for name, each in self._states[p].arrays.items()]
        for number, part, (codes,) in self._store.windows([[each.codes] for *_, each in arrays]):
            parameter, name, array = arrays[number]
            span = self._parts[parameter].span[part]
            if not (source := states[parameter].get(name)):
                codes.zero_()
            elif array.format is StateFormat.PLAIN:
                source.read_into(span, codes)
            else:
                for piece in state_formats.pieces(len(codes)):
                    values = torch.empty_like(codes[piece], dtype=torch.float32)
                    source.read_into(span[piece], values)
                    array.narrow(values, codes[piece], (part.start or 0) + piece.start, None)

    def fused_state(self, parameter: nn.Parameter) -> FusedState:
        if parameter not in self._states:
            self._states[parameter] = FusedState(shared=self._shared.get(parameter))
        return self._states[parameter]

    def share_state(self, shared: Mapping[nn.Parameter, SharedShard]) -> None:
        """Moves the state there, and keeps it there from now on."""
        self._shared = shared
        for parameter, state in self._states.items():
            state.shared = shared[parameter]
            for name, old in state.arrays.items():
                state.arrays[name] = new = state.shared.array(name, old.format)
                new.codes.copy_(old.codes)
                if new.tops is not None and old.tops is not None:
                    new.tops.copy_(old.tops)

    def resume_shared_state(self, states: Mapping[nn.Parameter, State]) -> None:
        """Like `replace_state`, for arrays that are in shared memory already."""
        for parameter, saved in states.items():
            state, names = self.fused_state(parameter), [name for name in saved if name != "step"]
            state.steps = saved.get("step", 0)
            like = torch.empty(0, dtype=master_dtype(parameter.dtype), device="meta")
            self.allocate_missing([(state, names, like)])

    def update(self, shards: Mapping[nn.Parameter, Shard], scale: float) -> None:
        ours = ((group, p) for group, p in self.parameters() if p in shards)
        self.run([(group, shards[p], self.fused_state(p)) for group, p in ours], scale)

    def run(
        self, work: Work, scale: float, sources: Sequence[tuple[Tensor, FusedState]] = ()
    ) -> None:
        """Updates these shards, each with its settings and state. Any thread may, in host memory.

        There it may read the old master weights and state from `sources`, which stay as they are.
        """
        self.allocate_missing(
            [(state, self.array_names(group), shard.master) for group, shard, state in work]
        )
        arrays = []
        for group, _, state in work:
            arrays.append([state.arrays[name] for name in self.array_names(group)])
            state.steps += bool(arrays[-1])
        batches: dict[object, tuple[Group, int, list[_Row]]] = {}
        for number, part, codes in self._store.windows(
            [[a.codes for a in each] for each in arrays]
        ):
            group, shard, state = work[number]
            if not flat_ops.is_native(shard.master):
                key = id(group), state.steps, shard.weight.dtype
                *_, rows = batches.setdefault(key, (group, state.steps, []))
                rows.append(_Row(shard, arrays[number], codes))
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
                [each.data_ptr() for each in codes],
            )
            if codes and (form := arrays[number][0].format) is not StateFormat.PLAIN:
                start = part.start or 0
                seed = state_formats.rounding_seed(state.steps, shard.start + start)
                update.round_state(form, [t.data_ptr() for t in _tops(arrays[number], start)], seed)
            if state.shared:
                state.shared.keep_journal(update)
            if sources:
                _read_from(update, sources[number], state, self.array_names(group))
            with shard.paging([gradient], [master, weight]) if shard.paging else _IN_MEMORY:
                self._run_native(update, master.numel(), group, state.steps)
        for batch in batches.values():
            self._update_together(*batch, scale)

    def allocate_missing(self, wanted: list[tuple[FusedState, list[str], Tensor]]) -> None:
        """Gives each state the named arrays, of zeros, for master weights like that tensor."""
        missing, likes = [], []
        for state, names, like in wanted:
            for name in (name for name in names if name not in state.arrays):
                is_narrow = like.dtype == torch.float32
                form = state_formats.FORMATS[self.state_format if is_narrow else "fp32"]
                if state.shared:
                    state.arrays[name] = state.shared.array(name, form)
                    continue
                dtype = state_formats.CODE_DTYPES.get(form, like.dtype)
                missing.append((state, name, form))
                likes.append(torch.empty(len(like), dtype=dtype, device="meta"))
        store = self._store
        for (state, name, form), like, codes in zip(
            missing, likes, store.allocate(likes), strict=True
        ):
            tops = None
            if form is StateFormat.BYTES:
                blocks = -(-len(like) // STATE_BLOCK)
                tops = torch.zeros(blocks, dtype=torch.int16, device=store.device)
            state.arrays[name] = StoredArray(codes, form, name in SIGNED, tops)

    @torch.no_grad()
    def _update_together(self, group: Group, steps: int, rows: list[_Row], scale: float) -> None:
        """The rows have one dtype."""
        assert scale == 1
        first, masters = rows[0], [row.shard.master for row in rows]
        if first.arrays and first.arrays[0].format is not StateFormat.PLAIN:
            for row in rows:
                self._update_narrow(group, steps, row)
        else:
            columns = zip(*((row.shard.gradient, *row.codes) for row in rows), strict=True)
            self._run_in_torch([masters, *map(list, columns)], group, steps)
        if first.shard.weight is not first.shard.master:
            foreach_copy_([row.shard.weight for row in rows], masters)

    def _update_narrow(self, group: Group, steps: int, row: _Row) -> None:
        shard, pairs = row.shard, list(zip(row.arrays, row.codes, strict=True))
        for piece in state_formats.pieces(len(shard.master)):
            state = [array.widen(codes[piece], piece.start) for array, codes in pairs]
            columns = [[each] for each in (shard.master[piece], shard.gradient[piece], *state)]
            self._run_in_torch(columns, group, steps)
            seed = state_formats.rounding_seed(steps, shard.start + piece.start)
            for values, (array, codes) in zip(state, pairs, strict=True):
                array.narrow(values, codes[piece], piece.start, seed)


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

    def _update_together(self, group: Group, steps: int, rows: list[_Row], scale: float) -> None:
        if not (kernels := flat_ops.find_gpu_kernels(rows[0].shard.master.device)):
            super()._update_together(group, steps, rows, scale)
            return
        table = [
            (s.master, s.weight, s.gradient, *codes, *_tops(arrays, 0)) for s, arrays, codes in rows
        ]
        seeds = [state_formats.rounding_seed(steps, row.shard.start) for row in rows]
        scale = -scale if group.get("maximize") else scale
        kernels.adam(table, scale, seeds, **self._settings(group, steps))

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


def _read_from(
    update: _native.Update, source: tuple[Tensor, FusedState], state: FusedState, names: list[str]
) -> None:
    master, old = source[0], [source[1].arrays.get(name) for name in names]
    for name, theirs in zip(names, old, strict=True):
        ours = state.arrays[name]
        if not theirs:
            ours.codes.zero_()
        elif ours.tops is not None and theirs.tops is not None:
            ours.tops.copy_(theirs.tops)
    update.read_from(master.data_ptr(), [each.codes.data_ptr() if each else 0 for each in old])


def _tops(arrays: Sequence[StoredArray], start: int) -> list[Tensor]:
    return [tops for array in arrays if (tops := array.tops_from(start)) is not None]


def _correction_step(group: Group, steps: int) -> int:
    """Turns bias correction off with a step count so large that the correction is exactly 1."""
    return steps if group.get("bias_correction", True) else 1 << 50


def _floats(group: Group, *names: str) -> dict[str, float]:
    return {name: float(group[name]) for name in names}
