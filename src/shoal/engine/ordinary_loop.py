"""Makes torch's own calls drive an engine: `loss.backward()`, clipping and the optimizer's methods.

They take the same path as `Engine.backward` and `Engine.step`, and mean what they do under DDP: the
gradient is the sum over a rank's backward calls, averaged over the ranks, until `zero_grad()`.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal._utils.autograd_graph import walk
from shoal._utils.phases import phase
from shoal._utils.torch_internals import (
    TRACKED_STEP,
    UNSCALES_ITSELF,
    intercept_backward,
    intercept_clipping,
)
from shoal.checkpoint.engine_state import EngineState
from shoal.engine.calls import Calls
from shoal.engine.loss_weights import Weight
from shoal.engine.optimizer_state import Convert, GatheredState
from shoal.engine.sharded_grad import ShardedGrad, scale_all, total_norm
from shoal.engine.step import Stepper, StepRequest
from shoal.engine.unmanaged_optimizers import tracking_unmanaged
from shoal.errors import ShoalError
from shoal.job import job
from shoal.optim.optimizers import parameters_of
from shoal.optim.wrapper import OptimizerWrapper
from shoal.sharding.grads.capture import GradientCapture, capture_backward, is_capturing

_METHODS = "step", "state_dict", "load_state_dict", UNSCALES_ITSELF


class OrdinaryLoop:
    def __init__(
        self, state: EngineState, stepper: Stepper, calls: Calls, clip_norm: float | None
    ) -> None:
        self.state, self.stepper, self.calls, self._clip_norm = state, stepper, calls, clip_norm
        self.reduction = stepper.reduction
        self._replaced: dict[OptimizerWrapper, dict[str, Any]] = {}
        self.is_driven = False  # Whether the script calls the engine's own `backward` or `step`.
        self._has_stepped = False
        self.refusal = ""  # Why torch's own calls cannot drive this engine, if they cannot.
        # These are for adapters. None may refer to the engine, which could then never be dropped.
        self.has_gradients = False  # Each backward call sets it.
        self.loss_weight: float | None = None  # For an engine that sums its gradients.
        self.after_backward: Callable[[], None] = lambda: None
        self.wrap_norm: Callable[[Tensor], Tensor] = lambda norm: norm
        self.convert_state: Convert = lambda _, value: value
        for wrapper in state.optimizers.wrappers:
            self.take_over(wrapper)
        if state.optimizers.wrappers:
            job.state(_Loops).append(self)

    def take_over(self, wrapper: OptimizerWrapper) -> None:
        """Gives the optimizer the engine's methods, and a view of the state that it has sharded."""
        optimizer = wrapper.optimizer
        view = self.reduction.edits.states[wrapper] = GatheredState(wrapper, self.state)
        attributes = vars(optimizer)
        self._replaced[wrapper] = {
            name: attributes[name] for name in _METHODS if name in attributes
        }
        if isinstance(attributes.get("step"), _Dropped):
            del self._replaced[wrapper]["step"]

        def step(_: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            self._step(wrapper)
            return loss

        hooked = torch.compiler.disable(Optimizer.profile_hook_step(step))
        setattr(hooked, TRACKED_STEP, True)
        attributes.update(
            state=view,
            step=MethodType(hooked, optimizer),
            state_dict=lambda: view.state_dict(self.convert_state),
            load_state_dict=view.load_state_dict,
        )
        attributes[UNSCALES_ITSELF] = False

    def close(self, was_dropped: bool) -> None:
        """A script that has only dropped the engine must not go on without it unawares."""
        if self in (loops := job.state(_Loops)):
            loops.remove(self)
        for wrapper, replaced in self._replaced.items():
            attributes = vars(wrapper.optimizer)
            for name in _METHODS:
                attributes.pop(name, None)
            attributes.update(replaced, state=defaultdict(dict))
            if was_dropped and (self._has_stepped or not self.is_driven):
                attributes["step"] = _Dropped()
                attributes.update({"state": _Dropped()} if self._has_stepped else {})
        self._replaced.clear()

    def _step(self, wrapper: OptimizerWrapper) -> None:
        if self.refusal:
            raise ShoalError(self.refusal)
        skips = self.state.loss_scale.is_dynamic
        stats = self.stepper.step(
            StepRequest([wrapper], self._clip_norm, skips, keeps_gradient=True)
        )
        self._has_stepped = True
        if stats:
            self.stepper.after_update(stats, None)


class _Dropped(dict[Any, Any]):
    """It stands in for the `step` and the `state` of an optimizer whose engine is gone."""

    def __init__(self) -> None:
        setattr(self, TRACKED_STEP, True)

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise ShoalError(
            "This optimizer's Engine, or the wrapper of its model, was dropped, and its state with "
            "it. Keep that in a variable for as long as you use the optimizer, or close() the "
            "engine to train on without it."
        )

    __getitem__ = __iter__ = __len__ = __reduce__ = get = items = values = __call__


class _Loops(list[OrdinaryLoop]):
    """Those of the open engines that have optimizers, oldest first on every rank."""

    def __init__(self) -> None:
        intercept_backward(_backward)
        intercept_clipping(nn.utils.clip_grad_norm_, _clip_norm)
        intercept_clipping(nn.utils.clip_grad_value_, _clip_value)
        intercept_clipping(nn.utils.get_total_norm, _total_norm)
        unscale = torch.amp.GradScaler.unscale_

        @functools.wraps(unscale)
        def unscale_(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> None:
            if scaler.is_enabled():
                _finish(parameters_of([optimizer]), "to unscale")
            unscale(scaler, optimizer)

        torch.amp.GradScaler.unscale_ = unscale_  # type: ignore[method-assign, assignment]


def is_taken_over(optimizer: Optimizer) -> bool:
    wrappers = (each for loop in job.state(_Loops) for each in loop.state.optimizers.wrappers)
    return any(wrapper.optimizer is optimizer for wrapper in wrappers)


def _backward(run: Callable[[Any], Any], roots: Any, gradients: Any, inputs: Any) -> Any:
    if is_capturing() or not (loops := job.state(_Loops)):
        return run(gradients)
    loss = roots[0] if len(roots) == 1 and isinstance(roots[0], Tensor) and not inputs else None
    reached = _find_reached(loops, roots) if not inputs else []
    scales = (each.state.loss_scale for each in reached or loops)
    scale = (
        min((each.value for each in scales if each.is_dynamic), default=1.0)
        if reached or inputs
        else 1.0
    )
    joined: list[tuple[OrdinaryLoop, float]] = []

    def begin(group: list[OrdinaryLoop], root: Tensor | None) -> float | None:
        weight = next((loop.loss_weight for loop in group if loop.loss_weight), 1.0)
        for loop in group:
            if loop.refusal:
                raise ShoalError(loop.refusal)
            loop.calls.check_usable("backward()")
            loop.reduction.before_backward()
        joined.extend((loop, weight) for loop in group)
        captures = [loop.state.model.gradients for loop in group]
        return stack.enter_context(capture_backward(root, captures, weight, None, scale, join))

    def join(capture: GradientCapture) -> None:
        """Reentrant checkpointing hides a part of the graph."""
        if found := [loop for loop in loops if loop.state.model.gradients is capture]:
            begin(found, None)

    with phase("backward"), ExitStack() as stack:
        stack.enter_context(tracking_unmanaged(loss) if scale != 1 else nullcontext())
        factor = begin(reached, loss)
        result = run(gradients if factor == 1 else tuple(each * factor for each in gradients))
    value = loss if loss is not None and loss.numel() == 1 else torch.tensor(math.nan, device="cpu")
    for loop, weight in joined:
        loop.reduction.losses.add(Weight(weight), value, is_plain=not loop.loss_weight)
        loop.reduction.after_backward()
        loop.has_gradients = True
    for loop in loops:
        if any(loop is each for each, _ in joined):
            loop.after_backward()
    return result


def _find_reached(loops: list[OrdinaryLoop], roots: Any) -> list[OrdinaryLoop]:
    """The search ends early, as the parameters of the last layer lie near the loss."""
    left = list(loops)
    for root in roots:
        for node in walk(root.grad_fn if isinstance(root, Tensor) else root.node):
            if not node.next_functions:
                left = [loop for loop in left if node not in loop.state.model.gradients.nodes]
                if not left:
                    return list(loops)
    return [loop for loop in loops if loop not in left]


def _finish(parameters: Iterable[Tensor], purpose: str) -> list[OrdinaryLoop]:
    """Only then does each rank have a `.grad` for the parameters that any rank has used."""
    identities = set(map(id, parameters))
    found = [each for each in job.state(_Loops) if not identities.isdisjoint(each.state.indices)]
    for loop in found:
        loop.reduction.finish(purpose)
    return found


def _as_list(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _total_norm(original: Callable[..., Tensor], tensors: Any, *args: Any, **kwargs: Any) -> Tensor:
    total = original(tensors := _as_list(tensors), *args, **kwargs)
    owners = [each.owner for each in tensors if isinstance(each, ShardedGrad)]
    loops = (each for each in job.state(_Loops) if each.reduction.gradients in owners)
    return next((loop.wrap_norm(total) for loop in loops), total)


def _clip_value(original: Callable[..., None], parameters: Any, *args: Any, **kwargs: Any) -> None:
    _finish(parameters := _as_list(parameters), "to clip")
    original(parameters, *args, **kwargs)


def _clip_norm(
    original: Callable[..., Tensor],
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Torch's own would take a norm of each parameter's, which rounds differently."""
    if not job.state(_Loops):
        return original(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    loops = _finish(parameters := _as_list(parameters), "to clip")
    gradients = [grad for each in parameters if (grad := each.grad) is not None]
    ours = [each for each in gradients if isinstance(each, ShardedGrad)]
    norm = (
        total_norm(ours)
        if ours and len(ours) == len(gradients) and float(norm_type) == 2
        else math.nan
    )
    if math.isfinite(norm):
        scale_all(ours, min(1.0, float(max_norm) / (norm + 1e-6)))
        total = ours[0].as_norm(norm)
    else:
        total = original(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    return loops[0].wrap_norm(total) if loops else total
