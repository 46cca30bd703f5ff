"""The tape, by which a stage runs outer code up to its own blocks without the earlier stages'.

An *event* is a call of a block or a layer, or an operation of outer code on a *tracked* tensor,
which is one that came out of an event. A stage that computes an event records its result, with a
name and a shape for each tensor. At a cut it sends the tape, and the tracked tensors that may
still be needed. A stage that replays the event returns those, and placeholders for the others.

So outer code takes the same path on all stages, even where that depends on values, and each
micro-batch may have shapes of its own. The generators' states are on the tape too.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import (
    next_sequence_number,
    version,
    view_base,
    without_subclasses,
)
from shoal.errors import MismatchError, ShoalError
from shoal.parallel.pipeline import side_effects, structure
from shoal.parallel.pipeline.aliases import Aliases
from shoal.parallel.pipeline.stages import Stages
from shoal.sharding.params.resharded import placeholder
from shoal.sharding.params.saved_tensors import WatchedTensor
from shoal.system import devices

# A placeholder can answer these, so they are no events.
METADATA = {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "layout"}
METADATA |= {"is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_floating_point"}
METADATA |= {"is_complex", "element_size", "grad_fn", "__repr__"}
_MARK = "_shoal_mark"


def name_of(function: Any) -> str:
    """Of what `__torch_function__` is given. An attribute's getter has the attribute's name."""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


@dataclass
class _Mark:
    tape: "Tape"
    origin: str  # The event that made it.
    number: int  # Among the results of such events.
    base: str = ""  # See `Aliases`.
    has_values: bool = True  # Not if it was made or edited on a stage that has not sent it.
    is_placeholder: bool = False  # It has no memory either.
    is_received: bool = False

    @property
    def name(self) -> str:
        return f"{self.origin} {self.number}"


class _Tracked(WatchedTensor):
    """A tensor has this class only between events, so modules and autograd see a plain one."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = partial(function, *args, **(kwargs := kwargs or {}))
        if (name := name_of(function)) in METADATA:
            with without_subclasses():
                return run()
        operands = structure.flatten([*args, *kwargs.values()])
        mark: _Mark = next(vars(each)[_MARK] for each in operands if type(each) is _Tracked)
        return mark.tape.operate(name, run, operands)


class Tape:
    def __init__(
        self,
        stages: Stages,
        stage: int,
        device: torch.device,
        at_cut: Callable[[list[str]], None],
        records: bool = True,
    ) -> None:
        """`at_cut` gets the tensors that the next module takes. It raises, or extends the tape.

        A pass that no other follows need not record, and then has only plain tensors.
        """
        self.stage, self._stages, self._device, self._at_cut = stage, stages, device, at_cut
        self._records = records
        self.events: list[list[Any]] = []
        self.used: set[str] = set()  # The tracked tensors whose values this stage has needed.
        self.made_by: list[tuple[range, str]] = []  # Modules, by their autograd nodes' numbers.
        # Called before each block. Its result gets the block's name and recorded side effects.
        self.watch: Callable[[], Callable[[str, list[Any]], None]] | None = None
        self._counts, self._aliases, self._effects = (
            Counter[str](),
            Aliases(),
            side_effects.Replay(),
        )
        self._position = self.depth = 0
        self._tensors: dict[str, weakref.ref[Tensor]] = {}
        self._received: dict[str, Tensor] = {}
        self._nodes: dict[str, Any] = {}  # The `grad_fn` that each received tensor must keep.
        self._states: list[Tensor] = []  # The generators', after the last event.

    def extend(self, events: list[list[Any]], tensors: dict[str, Tensor]) -> None:
        self.events, self._received = events, tensors

    def live_tensors(self) -> dict[str, Tensor]:
        """Those with values that something still refers to."""
        return {
            mark.name: tensor
            for tensor, mark in self._marked()
            if mark.has_values and not self._aliases.has_missed_edit(tensor, mark.base)
        }

    def check_replayed(self) -> None:
        """For a pass whose outer code has returned."""
        if self._position < len(self.events):
            self._raise_mismatch("its end")

    def close(self) -> None:
        self._effects.restore_attributes()
        for tensor, mark in self._marked():
            if not mark.is_placeholder:
                _unmark(tensor)
        self.events, self._received, self._nodes, self._tensors = [], {}, {}, {}
        self._position, self._records, self._at_cut = 0, False, lambda _: None
        self._aliases, self._effects = Aliases(), side_effects.Replay()

    def call(
        self, module: nn.Module, name: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        operands = structure.flatten([*args, *kwargs.values()])
        while self._position == len(self.events) and not self._stages.runs(self.stage, module):
            self._check_gradients_flow()
            self._at_cut([vars(each)[_MARK].name for each in operands if type(each) is _Tracked])
        if self._position == len(self.events):
            self._effects.check_caches(module, name, operands)
        return self._run_event(name, partial(run, *args, **kwargs), operands, module)

    def operate(self, name: str, run: Callable[[], Any], operands: list[Any]) -> Any:
        if name == "data_ptr" and self._records and not self.depth:
            raise ShoalError(
                "A kernel of its own runs between the model's blocks, where later pipeline stages "
                "could not replay it. Call it from a block, or from a module with weights."
            )
        is_live = self._position == len(self.events) and not self.depth
        if name == "register_hook" and is_live and vars(operands[0])[_MARK].is_received:
            raise ShoalError(
                "A hook is registered after a pipeline's cut on a tensor from before it, and would "
                "see only part of the gradient. Register it where the tensor is made."
            )
        # An edit through a view is one of its base too.
        bases = [view_base(each) for each in operands if type(each) is Tensor]
        return self._run_event(name, run, operands + [e for e in bases if e is not None], None)

    def _run_event(
        self, name: str, run: Callable[[], Any], operands: list[Any], module: nn.Module | None
    ) -> Any:
        arguments = [each for each in operands if isinstance(each, Tensor)]
        if module is not None and (collected := side_effects.collected_outputs()):
            operands = operands + structure.flatten(collected)
        if self._position < len(self.events) and not self.depth:
            return self._replay(name, operands, module)
        if self.depth or not self._records:
            return self._compute(name, run, arguments)
        snapshot = None if module is None else side_effects.Snapshot(module, operands)
        check = self.watch() if self.watch and module in self._stages.blocks else None
        before, first = _versions(arguments), next_sequence_number()
        result = self._compute(name, run, arguments)
        if module is not None:
            self.made_by.append((range(first, next_sequence_number()), name))
        pairs = zip(arguments, before, _versions(arguments), strict=True)
        edited = [tensor for tensor, old, new in pairs if old != new and type(tensor) in _PLAIN]
        result = self._record(name, result, operands, edited, snapshot)
        if check and snapshot:
            recorded: list[Any] = []
            list(snapshot.changes(recorded.append))
            check(name, structure.flatten(recorded))
        return result

    def _compute(self, name: str, run: Callable[[], Any], arguments: list[Tensor]) -> Any:
        self._check_gradients_flow()
        tracked = [each for each in arguments if type(each) is _Tracked]
        for tensor, mark in ((each, vars(each)[_MARK]) for each in tracked):
            if not mark.has_values:
                raise ShoalError(
                    f"{name!r} needs a result of {mark.origin!r}, which an earlier pipeline stage "
                    "has not sent, as no earlier micro-batch needed it or its pass is over. Use it "
                    "in every micro-batch, or pass it on as an argument of the blocks."
                )
            if self._aliases.has_missed_edit(tensor, mark.base):
                raise ShoalError(
                    f"{name!r} needs a result of {mark.origin!r}, whose memory was edited through "
                    "another view after a pipeline's cut, where views become copies. Compute a new "
                    "tensor in place of that edit."
                )
            self.used.add(mark.name)
        for tensor in tracked:
            tensor.__class__ = Tensor  # type: ignore[assignment]
        self.depth += 1
        try:
            return run()
        finally:
            self.depth -= 1
            for tensor in tracked:
                tensor.__class__ = _Tracked
                if not self._records and not self._aliases.has_copies(vars(tensor)[_MARK].base):
                    _unmark(tensor)

    def _record(
        self,
        name: str,
        result: Any,
        operands: list[Any],
        edited: list[Tensor],
        snapshot: side_effects.Snapshot | None,
    ) -> Any:
        places = {id(each): at for at, each in enumerate(operands)}

        def describe(tensor: Tensor) -> list[Any]:
            dtype, mark = structure.encode(tensor.dtype), vars(tensor)[_MARK]
            return [mark.origin, mark.number, mark.base, list(tensor.shape), dtype, tensor.is_cpu]

        def refer(value: Any) -> Any:
            if id(value) in places or not isinstance(value, Tensor):
                return places.get(id(value))
            if type(value) not in _PLAIN:
                raise structure.NotSendable(f"a {type(value).__name__} is not a plain tensor.")
            return describe(value if type(value) is _Tracked else self._mark(value, name))

        if isinstance(result, nn.Parameter) and id(result) not in places:
            result = result.view_as(result)
        encode = partial(structure.encode, refer=refer)
        try:
            edits = [[places[id(each)], describe(self._mark(each, name))] for each in edited]
            encoded = None if name == "register_hook" else encode(result)
            changes = list(snapshot.changes(encode)) if snapshot else []
        except structure.NotSendable as error:
            raise ShoalError(f"In the result of {name!r}, {error}") from None
        self.events.append([name, edits, encoded, changes, self._read_generators()])
        self._position += 1
        return result

    def _replay(self, name: str, operands: list[Any], module: nn.Module | None) -> Any:
        recorded, edits, result, changes, states = self.events[self._position]
        if recorded != name:
            self._raise_mismatch(repr(name))
        self._position += 1

        def resolve(reference: Any) -> Any:
            if isinstance(reference, int):
                return operands[reference]
            known = self._tensors.get(_Mark(self, *reference[:2]).name, lambda: None)()
            return self._receive(None, *reference) if known is None else known

        for place, described in edits:
            self._receive(operands[place], *described)
        decode = partial(structure.decode, resolve=resolve)
        decoded = decode(result)
        for change in changes:
            assert module is not None
            ours = self._stages.is_on_rank_of(self.stage, module)
            self._effects.apply(change, module, operands, decode, ours)
        for generator, state in zip(devices.generators(), states, strict=False):
            generator.set_state(state)
        return decoded

    def _receive(
        self,
        edited: Tensor | None,
        origin: str,
        number: int,
        base: str,
        shape: list[int],
        dtype: Any,
        is_cpu: bool,
    ) -> Tensor:
        """One of a replayed event's tensors. If the event has `edited` one, that must become it."""
        mark = _Mark(self, origin, number, base)
        received = self._received.pop(mark.name, None)
        is_blank = edited is None or getattr(vars(edited).get(_MARK), "is_placeholder", False)
        device = torch.device("cpu") if is_cpu else self._device
        tensor = received
        if tensor is None:
            tensor = placeholder(tuple(shape), structure.decode(dtype), device).detach()
        if edited is not None:
            _unmark(edited)
            if is_blank or edited.shape != tensor.shape:
                edited.data = tensor if received is None else torch.empty_like(tensor)
            with torch.enable_grad():
                tensor = edited if received is None else edited.copy_(received)
        if received is not None:
            mark.is_received = True
            self._aliases.add_copy(tensor, base)
            if received.requires_grad:
                self._nodes[mark.name] = tensor.grad_fn
        mark.has_values, mark.is_placeholder = received is not None, received is None and is_blank
        return self._track(tensor, mark)

    def _mark(self, tensor: Tensor, origin: str) -> Tensor:
        mark = _Mark(self, origin, self._counts[origin])
        mark.base = self._aliases.find_base(tensor, mark.name)
        return self._track(tensor, mark)

    def _track(self, tensor: Tensor, mark: _Mark) -> Tensor:
        vars(tensor)[_MARK], tensor.__class__ = mark, _Tracked
        self._tensors[mark.name] = weakref.ref(tensor)
        self._counts[mark.origin] = max(self._counts[mark.origin], mark.number + 1)
        return tensor

    def _marked(self) -> list[tuple[Tensor, _Mark]]:
        tensors = ((name, reference()) for name, reference in self._tensors.items())
        marks = ((n, t, vars(t).get(_MARK)) for n, t in tensors if t is not None)
        return [(tensor, mark) for n, tensor, mark in marks if mark and mark.name == n]

    def _read_generators(self) -> list[Tensor]:
        """Their states, if those have changed since the last event."""
        before, self._states = self._states, [each.get_state() for each in devices.generators()]
        is_same = len(before) == len(self._states) and all(map(torch.equal, before, self._states))
        return [] if is_same else self._states

    def _check_gradients_flow(self) -> None:
        """An autograd function takes over its results, even those that were only replayed."""
        nodes, self._nodes = self._nodes, {}
        for tensor, mark in self._marked() if nodes else ():
            if tensor.grad_fn is not nodes.get(mark.name, tensor.grad_fn):
                raise ShoalError(
                    f"The result of {mark.origin!r} crosses a pipeline's cut inside an autograd "
                    "function, which would lose its gradient. For checkpoint(), pass "
                    "use_reentrant=False. Call any other such function from inside a block."
                )

    def _raise_mismatch(self, reached: str) -> NoReturn:
        self._check_gradients_flow()
        raise MismatchError(
            f"Pipeline stage {self.stage % self._stages.count} has reached {reached}, where an "
            f"earlier stage ran {self.events[self._position][0]!r}. Between the blocks, all stages "
            "must take the same path, so that code cannot depend on the rank or count its calls."
        )


_PLAIN = (Tensor, _Tracked)


def is_tracked(tensor: Tensor) -> bool:
    return type(tensor) is _Tracked


def _unmark(tensor: Tensor) -> None:
    if vars(tensor).pop(_MARK, None):
        tensor.__class__ = Tensor


def _versions(tensors: Iterable[Tensor]) -> list[int]:
    with without_subclasses():
        return [0 if each.is_inference() else version(each) for each in tensors]
