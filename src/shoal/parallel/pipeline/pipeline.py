"""`Pipeline`: gives a model's modules to stages, and diverts their calls to a tape."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shoal._utils.patching import patched
from shoal._utils.torch_internals import CALL_WITH_HOOKS, in_backward, module_hooks, version
from shoal.errors import ConfigError, ShoalError
from shoal.hf.models import bare_name, pretrained_parts
from shoal.job import job
from shoal.optim.wrapper import Shard
from shoal.parallel.model_patch import ModelPatch
from shoal.parallel.pipeline.absent import AbsentParameters
from shoal.parallel.pipeline.inference import Inference
from shoal.parallel.pipeline.links import Links
from shoal.parallel.pipeline.stages import plan_stages
from shoal.parallel.pipeline.tape import Tape
from shoal.parallel.slice_guard import refuse_copy
from shoal.sharding.context import EngineContext
from shoal.sharding.layout.blocks import Chain

_LIBRARIES = ("shoal.", "torch.", "transformers.", "peft.")


class _Running:
    pipeline: "Pipeline | None" = None


class Pipeline:
    def __init__(self, patch: ModelPatch, context: EngineContext) -> None:
        """It must be the last to add to the patch, so that a skipped block has no other wrapper."""
        model, self.axis, self.device = patch.model, context.mesh.pipeline, context.device
        self.stages = stages = plan_stages(model, context.config)
        self.links = Links(context.mesh, context.channel, context.device)
        self.inference = Inference(self.stages, self.links, context)
        self._tape: Tape | None = None
        everywhere, holders = list(range(self.axis.size)), stages.find_holders()
        self.holders = {
            parameter: holders.get(parameter, everywhere) if parameter.numel() else everywhere
            for parameter in patch.parameters
        }
        for parameter, ranks in self.holders.items():
            patch.place(parameter, ranks)
        for block, stage in stages.blocks.items() if isinstance(model, Chain) else ():
            patch.start_from(block.modules(), "pipeline", stage % self.axis.size)
        self._absent = AbsentParameters(
            {
                p: patch.name_of(p)
                for p, ranks in self.holders.items()
                if self.axis.rank not in ranks
            }
        )
        # Wrappers call these `forward`s directly. Wrapping an inner one would turn off fusion.
        outermost = {model, *(part for _, part in pretrained_parts(model))}
        for name, module in model.named_modules():
            if module in stages.blocks or module in stages.layers:
                patch.wrap(module, partial(self._call, module, bare_name(name)), CALL_WITH_HOOKS)
            elif module in stages.outer:
                patch.wrap(
                    module, self._enter, "forward" if module in outermost else CALL_WITH_HOOKS
                )

    def connect(self) -> None:
        """All ranks call it."""
        size = self.axis.size
        ring = {(rank, (rank + step) % size) for rank in range(size) for step in (1, -1)}
        ties = {tuple(ranks) for ranks in self.holders.values()}
        self.links.connect(
            ring | {(a, b) for ranks in ties for a in ranks for b in ranks if a != b}
        )

    @contextmanager
    def following(self, tape: Tape) -> Iterator[None]:
        """In the block, the model's modules are events of the tape."""
        running = job.state(_Running)
        if running.pipeline:
            raise ShoalError(
                "One pipeline cannot run inside another's pass, whose stages are at different "
                "micro-batches. Call this model before forward_backward(), and put its results in "
                "the micro-batches."
            )
        running.pipeline, self._tape = self, tape
        try:
            with self._absent.guarded():
                yield
        finally:
            running.pipeline = self._tape = None
            tape.close()

    @contextmanager
    def guarding_buffers(self) -> Iterator[None]:
        """Outer code runs on every stage, and on each at another micro-batch."""
        before = [
            (f"{type(module).__name__}.{name}", buffer, version(buffer))
            for module in self.stages.outer
            for name, buffer in module.named_buffers(recurse=False)
            if not buffer.is_inference()
        ]
        yield
        if edited := [name for name, buffer, old in before if version(buffer) != old]:
            raise ShoalError(
                f"The buffer {edited[0]} is updated between the blocks, which every stage of a "
                "pipeline would do by itself. Move it into a block or a module with weights."
            )

    def keep_buffers(self, stage: int) -> Callable[[], None]:
        """The result undoes a pass's updates, as of a batch norm's statistics."""
        parts = [
            m for m in (*self.stages.blocks, *self.stages.layers) if self.stages.runs(stage, m)
        ]
        buffers = {each for part in parts if part.training for each in part.buffers()}
        # The others are masks or quantised weights, which are large and constant.
        kept = [(b, b.clone()) for b in buffers if b.is_floating_point() or b.numel() == 1]

        def restore() -> None:
            for buffer, before in kept:
                buffer.data.copy_(before)  # Earlier micro-batches may have saved it for backward.

        return restore

    def sum_tied(self, shards: Mapping[nn.Parameter, Shard]) -> None:
        """Adds up the gradients of the stages' copies of a parameter. All ranks call it."""
        rank = self.axis.rank
        tied = {p: shard.gradient for p, shard in shards.items() if len(self.holders[p]) > 1}
        peers = sorted({each for parameter in tied for each in self.holders[parameter]} - {rank})
        shared = {peer: [p for p in tied if peer in self.holders[p]] for peer in peers}
        for peer in peers:
            self.links.expect(peer, 1)
            self.links.send(peer, "tied", [tied[parameter] for parameter in shared[peer]])
        parts = {
            peer: dict(zip(shared[peer], self.links.receive(peer, "tied"), strict=True))
            for peer in peers
        }
        self.links.flush()
        for parameter, ours in tied.items():  # In one order on all, so that they get the same bits.
            terms = [ours if r == rank else parts[r][parameter] for r in self.holders[parameter]]
            torch.add(functools.reduce(Tensor.add_, terms[:-1]), terms[-1], out=ours)

    def __reduce__(self) -> NoReturn:
        refuse_copy()

    def _enter(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A call of the model outside `forward_backward` goes through all stages at once."""
        if torch.compiler.is_compiling():
            _refuse_compiler()
        if self._tape or in_backward():
            return run(*args, **kwargs)
        return self.inference.run(partial(run, *args, **kwargs), [args, kwargs], self.following)

    def _call(
        self, module: nn.Module, name: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not (tape := self._tape):
            if not in_backward():
                return self._enter(partial(self._call, module, name, run), *args, **kwargs)
            if not any(self.axis.rank in self.holders[each] for each in module.parameters()):
                raise ShoalError(
                    f"Backward has recomputed {name!r}, which is on another pipeline stage. "
                    "Checkpoint each block by itself, and not several together."
                )
        if not tape or tape.depth:
            return run(*args, **kwargs)
        if not any(map(_is_users, module_hooks(module))):
            return tape.call(module, name, run, *args, **kwargs)
        # As outer code, its hooks run on the later stages too, whose loss may need their results.
        with patched(module, forward=partial(tape.call, module, name, module.forward)):
            return run(*args, **kwargs)


def _is_users(hook: Any) -> bool:
    function = hook.func if isinstance(hook, partial) else hook
    return not str(getattr(function, "__module__", "")).startswith(_LIBRARIES)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _refuse_compiler() -> None:
    raise ConfigError(
        "torch.compile cannot trace a model across the stages of a pipeline. Drop it, and let "
        "Config(compile=True) compile each block."
    )
