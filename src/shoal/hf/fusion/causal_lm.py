"""Causal language models that are called with labels: their head is fused with the loss."""

import ast
import inspect
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from shoal._utils.torch_internals import COMPILED_CALL, version
from shoal.hf.fusion import padding
from shoal.hf.fusion.blocks import FusedBlock
from shoal.hf.fusion.forward import (
    COMPILED,
    UNSUPPORTED,
    autocast,
    find_foreign_code,
    fused_as,
    fused_forward,
    is_defined_in,
)
from shoal.hf.fusion.linear import FusedLinear, FusedLora, can_multiply
from shoal.hf.fusion.logits import HeadInputs, LazyLogits, hide_lazy_logits
from shoal.hf.fusion.rewriting import Rewriter, RewrittenForward, child_call
from shoal.hf.models import IGNORED_LABEL, PER_TOKEN_OUTPUTS, is_pretrained
from shoal.kernels.cross_entropy import linear_cross_entropy
from shoal.kernels.ops import PLAIN
from shoal.system.transfers import Download

# Any other input, such as an image or a cache, may bring tokens that the mask does not describe.
_TEXT_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"}
_TEXT_INPUTS |= {"labels", "shift_labels", "num_items_in_batch"}


class _HeadRewriter(Rewriter):
    """`logits = self.head(x)`, and `self.loss_function(...)`."""

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if ast.unparse(node.targets[0]).endswith("logits") and (call := child_call(node.value)):
            context = (ast.Name(name, ast.Load()) for name in ("labels", "kwargs"))
            node.value = self.call("project", *call, *context)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) != "self.loss_function":
            return self.generic_visit(node)
        return self.call("loss", node.func, *node.args, keywords=node.keywords)


class FusedCausalLm(RewrittenForward):
    kind, rewriter = "head with cross-entropy", _HeadRewriter

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._names = list(inspect.signature(module.forward).parameters)
        self._targets: tuple[object, Tensor] | None = None  # Of the running call, on the CPU.
        self.leaves_loss = False  # While it is set, the caller makes the loss from lazy logits.

    @classmethod
    def for_module(cls, module: Any) -> Self | None:
        if not is_pretrained(module) or not module.can_generate():
            return None
        if not {"labels", "kwargs"} <= inspect.signature(module.forward).parameters.keys():
            return None
        fused = cls.if_it_calls(module, "loss")
        return fused if fused and "project" in fused.methods else None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.decline(COMPILED)
        if self.leaves_loss:
            return self._find_head() and super().run(*args, **kwargs)
        given = dict(zip(self._names, args, strict=False)) | kwargs
        if given.get("labels") is None or not self._find_head():
            return None
        try:
            targets = _find_targets(given)
            if targets is not None and (kept := self._read_inputs(given, targets)):
                kwargs[padding.ARGUMENT] = kept
            return hide_lazy_logits(super().run(*args, **kwargs))
        finally:
            self._targets = None

    def project(self, layer: Any, hidden: Any, labels: Any, options: dict[str, Any]) -> Any:
        if (head := self._find_head()) is None or layer is not head.module:
            return layer(hidden)
        if labels is None and not self.leaves_loss:
            return layer(hidden)
        if type(hidden) not in PLAIN or not can_multiply(*autocast(hidden, *head.parameters())):
            self.decline(UNSUPPORTED)
            return layer(hidden)
        kept = options.get(padding.ARGUMENT)
        kept = kept if kept and kept.is_kept.shape == hidden.shape[:-1] else None
        return LazyLogits(HeadInputs(hidden, layer, kept), layer.weight.shape[0])

    def loss(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.leaves_loss:
            return function(*args, **kwargs)
        given = dict(zip(("logits", "labels", "vocab_size"), args, strict=False)) | kwargs
        logits, targets = given.get("logits"), _find_targets(given)
        head = logits.as_head() if isinstance(logits, LazyLogits) and len(args) <= 3 else None
        if logits is None or head is None or not _is_plain_loss(function):
            self.decline("the model does more to its logits than scaling and capping")
        elif targets is None or (targets.numel(), given.get("vocab_size")) != (
            logits.shape[:-1].numel(),
            logits.shape[-1],
        ):
            self.decline("its labels are not one integer for each token")
        else:
            hidden, divisor = logits.inputs.hidden.flatten(0, -2), given.get("num_items_in_batch")
            divisor = divisor.to(hidden.device) if isinstance(divisor, Tensor) else divisor
            if self._targets and self._targets[0] == _identify_targets(given):
                targets = self._targets[1]
            ignored = given.get("ignore_index", IGNORED_LABEL)
            return linear_cross_entropy(hidden, head, targets.flatten().cpu(), ignored, divisor)
        return function(*args, **kwargs)

    def _find_head(self) -> FusedLinear | None:
        head = fused_as(self.module.get_output_embeddings(), FusedLinear)
        if head is None or not isinstance(head.module, nn.Linear):
            return self.decline("its head is not a plain linear layer, or has hooks")  # type: ignore[no-any-return]
        if not self.leaves_loss and not _is_plain_loss(self.module.loss_function):
            return self.decline("it has a loss function of its own")  # type: ignore[no-any-return]
        return head

    def _read_inputs(self, given: dict[str, Any], targets: Tensor) -> padding.KeptTokens | None:
        """In one wait. If the loss read the labels, it would wait for the whole forward pass."""
        mask = given.get("attention_mask")
        if not (isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape == targets.shape):
            mask = None
        has_token = None if mask is None else Download(mask != 0)
        self._targets = _identify_targets(given), Download(targets.contiguous()).get()
        if mask is None or has_token is None:
            return None
        is_labelled = self._targets[1] != given.get("ignore_index", IGNORED_LABEL)
        is_kept = has_token.get() | is_labelled
        if is_kept.all() or not is_kept.any():
            return None
        if cause := self._find_reader_of_padding(given, not is_kept.equal(has_token.get())):
            return self.decline(f"its padding was computed, as {cause}")  # type: ignore[no-any-return]
        return padding.KeptTokens(is_kept, mask.device)

    def _find_reader_of_padding(self, given: dict[str, Any], keeps_some: bool) -> str | None:
        """What could tell that padding had been left out, other than its logits."""
        config = self.module.config.get_text_config()
        if keeps_some and config._attn_implementation != "sdpa":
            # A token that may see none gets equal scores for all, from an additive mask.
            return "padding has labels, and may attend to other padding"
        if not (torch.is_grad_enabled() and any(p.requires_grad for p in self.module.parameters())):
            return "no backward pass would notice if its logits were used"
        for name in PER_TOKEN_OUTPUTS:
            if given.get(name) or (given.get(name) is None and getattr(config, name, None)):
                return f"{name} is on"
        for name, value in given.items():
            if name not in _TEXT_INPUTS and not isinstance(value, int | float | str | None):
                return f"it was given {name}"
        if given.get("logits_to_keep"):
            return "it was given logits_to_keep"
        decoder = self.module.get_decoder()
        lists = [each for each in decoder.children() if isinstance(each, nn.ModuleList)]
        if len(lists) != 1 or not all(
            isinstance(fused_forward(each), FusedBlock) for each in lists[0]
        ):
            return "not all of its blocks are fused"
        if any(vars(each).get(COMPILED_CALL) for each in lists[0]):
            return "its blocks are compiled"
        outside = {self.module, *self.module.get_input_embeddings().modules()}
        inside = [(name, each) for name, each in self.module.named_modules() if each not in outside]
        for name, module in inside:
            is_plain_lora = isinstance(fused_forward(module), FusedLora) and not module.lora_variant
            if is_defined_in(type(module).forward, "peft.") and not is_plain_lora:
                return f"{name} is an adapter other than plain LoRA"
        return find_foreign_code(inside)


def _is_plain_loss(function: Any) -> bool:
    is_causal = getattr(function, "__name__", "") == "ForCausalLMLoss"
    return is_causal and is_defined_in(function, "transformers.loss.")


def _identify_targets(given: dict[str, Any]) -> object:
    """It differs if the model has replaced or edited its labels."""
    tensors = [each for name in ("labels", "shift_labels") if (each := given.get(name)) is not None]
    versions = [(id(each), each.is_inference() or version(each)) for each in tensors]
    return versions, given.get("ignore_index", IGNORED_LABEL)


def _find_targets(given: dict[str, Any]) -> Tensor | None:
    """The label that each token predicts."""
    shifted = given.get("shift_labels")
    labels = given.get("labels") if shifted is None else shifted
    if not isinstance(labels, Tensor) or labels.dtype != torch.int64 or not labels.ndim:
        return None
    if shifted is not None:
        return labels
    return functional.pad(labels, (0, 1), value=given.get("ignore_index", IGNORED_LABEL))[..., 1:]
