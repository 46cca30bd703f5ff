"""`optimizer.state` and the optimizer's state dict, which show the whole state on any rank.

What the script reads is a copy, which its rank keeps until the engine's next collective call. That
stores any edit that all ranks have made alike. See the note in `sharding/remote_shards.py`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from shoal._utils.patching import patched
from shoal._utils.tensors import WriteWatcher, digest
from shoal._utils.torch_internals import tree_leaves, tree_map_only
from shoal.checkpoint.engine_state import EngineState
from shoal.errors import ShoalError
from shoal.optim import subclasses
from shoal.optim.optimizers import repr_digest
from shoal.optim.wrapper import OptimizerWrapper

MASTERS = "master_weights"  # The key of the fp32 values of 16-bit parameters, by their numbers.

Convert = Callable[[Any, Any], Any]


class GatheredState(MutableMapping[Any, Any]):
    """It stands in for torch's `defaultdict`."""

    def __init__(self, wrapper: OptimizerWrapper, engine: EngineState) -> None:
        self._wrapper, self._engine, self._shards = wrapper, engine, engine.shards
        self._copies: dict[Any, Any] = {}
        self._digests: dict[Any, str] = {}  # Of the copies, before any edit.
        self._handed_out = WriteWatcher()  # The tensors of state dicts.
        self._is_complete = False  # Whether whatever has no copy has no state.

    def __getitem__(self, key: Any) -> Any:
        if key not in self._copies:
            self._copies[key] = {} if self._is_complete else self._read(key, on_device=True)
            self._digests[key] = _digest(self._copies[key])
        return self._copies[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._copies[key] = value

    def __delitem__(self, key: Any) -> None:
        self._copies[key] = {}

    def __contains__(self, key: object) -> bool:
        return _is_present(self[key])

    def __iter__(self) -> Iterator[Any]:
        stored: list[Any] = []
        if not self._is_complete:
            stateful, holders = self._shards.find_stateful(), self._shards.refresh()
            ours = (
                i for i, wrapper in holders.items() if wrapper is self._wrapper and i in stateful
            )
            stored = [
                *(self._engine.model.parameters[i] for i in ours),
                *self._wrapper.shared_state(),
            ]
        keys = dict.fromkeys([*stored, *self._copies])
        return iter([key for key in keys if _is_present(self._copies.get(key, True))])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.read_all().items())

    def get(self, key: Any, default: Any = None) -> Any:
        return value if _is_present(value := self[key]) else default

    def clear(self) -> None:
        self._copies, self._digests, self._is_complete = {}, {}, True

    def read_all(self, convert: Convert = lambda _, value: value) -> dict[Any, Any]:
        """A copy on the CPU, which the rank does not keep."""
        whole = ((key, self._copies.get(key) or self._read(key, on_device=False)) for key in self)
        return {k: convert(k, v) if isinstance(k, Tensor) else v for k, v in whole}

    def state_dict(self, convert: Convert) -> dict[str, Any]:
        """With the state on the CPU. `convert` gets each parameter's, and its master weights."""
        optimizer, model = self._wrapper.optimizer, self._engine.model
        self._notice_replacement()
        with patched(optimizer, state=self.read_all(convert)):
            entries = type(optimizer).state_dict(optimizer)
        live = set(map(id, tree_leaves(list(self._copies.values()))))
        self._handed_out.add([e for e in tree_leaves(entries.get("state")) if id(e) not in live])
        masters = {
            number: convert(parameter, model.read_weight(index).clone())
            for number, (_, parameter) in enumerate(self._wrapper.parameters())
            if model.edits.has_masters(index := self._shards.indices[id(parameter)])
        }
        masters = {number: values for number, values in masters.items() if values is not None}
        return entries | {MASTERS: masters} if masters else entries

    def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Torch would round the state to a 16-bit parameter's dtype, and move it all to a GPU."""
        optimizer, specs = self._wrapper.optimizer, self._engine.model.specs
        groups, parameters = optimizer.param_groups, [p for _, p in self._wrapper.parameters()]
        self._shards.refresh()
        self._handed_out.clear()
        ours = {p: specs[self._shards.indices[id(p)]] for p in parameters}
        stand_ins = {
            p: torch.empty((), dtype=spec.precise_dtype, device="cpu").expand(spec.full_shape)
            for p, spec in ours.items()
        }
        copies = [group | {"params": [stand_ins[p] for p in group["params"]]} for group in groups]
        with patched(optimizer, param_groups=copies, state=defaultdict(dict)):
            type(optimizer).load_state_dict(optimizer, state_dict, *args, **kwargs)
            state, loaded = optimizer.state, optimizer.param_groups
        for parameter, spec in ours.items() if self._wrapper.traits.fused else ():
            for name, value in state.get(stand_ins[parameter], {}).items():
                if isinstance(value, Tensor) and name != "step" and value.shape != spec.full_shape:
                    raise ShoalError(
                        f"The state dict's {name!r} for {spec.name!r} has the shape "
                        f"{tuple(value.shape)}, and the parameter has {spec.full_shape}."
                    )
        for group, new in zip(groups, loaded, strict=True):
            kept = group["params"]
            group.clear()
            group.update(new, params=kept)
        keys = {stand_in: parameter for parameter, stand_in in stand_ins.items()}
        self.clear()
        self._copies, optimizer.state = {keys.get(k, k): v for k, v in state.items()}, self  # type: ignore[assignment]
        for number, values in state_dict.get(MASTERS, {}).items():
            if values.shape == ours[parameters[number]].full_shape:
                self._engine.model.edits.note_exact(
                    self._shards.indices[id(parameters[number])], values
                )

    def check_not_loaded_in_place(self) -> None:
        """In torch, a state dict's tensors are the state itself."""
        if self._handed_out.clear():
            raise ShoalError(
                "The script has written to the tensors of optimizer.state_dict(), as dcp.load() "
                "does, and they are copies. Pass that dict to optimizer.load_state_dict() as well."
            )

    def describe_edits(self) -> dict[str, str]:
        """In a form that is equal on ranks that have done the same. It is empty if it has none."""
        self._notice_replacement()
        kind = type(self._wrapper.optimizer).__name__
        facts = {f"the state of {kind}": "replaced"} if self._is_complete else {}
        for key, value in self._copies.items():
            if (now := _digest(value)) != self._digests.get(key):
                index = self._shards.indices.get(id(key))
                name = key if index is None else self._engine.model.specs[index].name
                facts[f"the optimizer's state of {name!r}"] = f"edited, with digest {now}"
        return dict(sorted(facts.items()))

    def commit(self) -> None:
        """All ranks call it, once they have found their edits to be alike."""
        if self._copies or self._is_complete:
            edited = {k: v for k, v in self._copies.items() if _digest(v) != self._digests.get(k)}
            for _, parameter in self._wrapper.parameters():
                if self._is_complete or parameter in edited:
                    index = self._shards.indices[id(parameter)]
                    self._shards.take_state(index, self._copies.get(parameter, {}))
            shared = {} if self._is_complete else self._wrapper.shared_state()
            shared |= {key: value for key, value in edited.items() if not isinstance(key, Tensor)}
            self._wrapper.replace_shared_state({k: v for k, v in shared.items() if _is_present(v)})
        self.discard()

    def discard(self) -> None:
        self._copies, self._digests, self._is_complete = {}, {}, False

    def _notice_replacement(self) -> None:
        optimizer: Any = self._wrapper.optimizer
        if optimizer.state is not self:
            self.clear()
            self._copies, optimizer.state = dict(optimizer.state), self

    def _read(self, key: Any, on_device: bool) -> Any:
        if not isinstance(key, Tensor):
            return self._wrapper.shared_state().get(key, {})
        index = self._shards.indices.get(id(key))
        if index is None or self._shards.refresh().get(index) is not self._wrapper:
            return {}
        state, device = self._shards.read_state(index), key.device if on_device else "cpu"
        return {
            name: value if name == "step" else tree_map_only(Tensor, lambda t: t.to(device), value)
            for name, value in state.items()
        }


def _is_present(value: object) -> bool:
    return not isinstance(value, dict) or bool(value)


def _digest(value: Any) -> str:
    plain = subclasses.pack(value) if isinstance(value, dict) else value
    return repr_digest(tree_map_only(Tensor, digest, plain))
