"""Tries every kernel once, since Triton compiles them only on the machine that runs them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shoal._native import NORM_BLOCK
from shoal.kernels import ops, reference

_Comparisons = Iterator[tuple[str, Any, Any]]


def check(device: torch.device, dtype: torch.dtype, head_size: int = 64) -> str | None:
    """Why the kernels cannot be used for `dtype` on `device`, or None if they can."""
    if device.type not in ops.DEVICES:
        return f"there are no kernels for {device.type}"
    if device.type == "cuda" and not is_recent_nvidia(device):
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or later"
    # TF32, if it is allowed, keeps as many digits as fp16.
    tolerance = 8 * max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps)
    return _compare(_comparisons(device, dtype, head_size), tolerance, dtype)


def check_step(device: torch.device) -> str | None:
    """The same for the kernels of the optimizer's step."""
    return _compare(_step_comparisons(device), 1e-5, torch.float32)


def is_recent_nvidia(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def _compare(comparisons: _Comparisons, tolerance: float, dtype: torch.dtype) -> str | None:
    try:
        with torch.inference_mode(False), torch.enable_grad():
            for name, results, formulas in comparisons:
                for result, formula in zip(ops.as_tuple(results), formulas, strict=True):
                    error = (result.cpu() - formula).abs().max() / formula.abs().max()
                    if not error <= tolerance:
                        return f"the {name} kernel is off by {error.item():.1%} in {dtype}"
    except Exception as failure:  # Triton, ptxas and the C compiler fail in many ways.
        # CUDA gives the cause first, and Triton gives it last, after the kernel's source.
        lines = str(failure).strip().splitlines()
        cause = " ".join(lines[:1] + lines[1:][-1:])
        return f"the kernels do not run here: {type(failure).__name__}: {cause}"
    return None


def _step_comparisons(device: torch.device) -> _Comparisons:
    from shoal.optim import gpu_kernels

    first = torch.linspace(1, 2, NORM_BLOCK, dtype=torch.float32, device="cpu")
    master, gradient, mean, square = (first.to(device, copy=True) for _ in range(4))
    gpu_kernels.accumulate(gradient, master, 0.5, None, False)
    yield "accumulate", gradient, [1.5 * first]
    squares = master.new_empty(1, dtype=torch.float64)
    gpu_kernels.square_blocks([(master, squares)])
    yield "square_blocks", squares, [first.square().sum()]
    settings = {"lr": 0.5, "beta1": 0.0, "beta2": 0.0, "eps": 0.0, "weight_decay": 0.0, "step": 1}
    gpu_kernels.adam(
        [(master, master, gradient, mean, square)], 1.0, (), decoupled=True, **settings
    )
    yield "adam", master, [first - 0.5]


def _comparisons(device: torch.device, dtype: torch.dtype, head_size: int) -> _Comparisons:
    """Each operator's name, its results, and the same from `reference.py` in fp64 on the CPU."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    x, y, grad, weight = draw(40, 64), draw(40, 64), draw(40, 64), draw(64)
    formula, grads = _differentiate(reference.rms_norm, (x, weight), (1e-5, 1.0), grad)
    yield "rms_norm", ops.rms_norm(x, weight, 1e-5, 1.0), [formula]
    yield "rms_norm_backward", ops.rms_norm_backward(grad, None, x, weight, 1e-5, 1.0), grads
    total = _exact(x) + _exact(y)
    formula = reference.rms_norm(total, _exact(weight), 1e-5, 0.0)
    yield "add_rms_norm", ops.add_rms_norm(x, y, weight, 1e-5, 0.0), [formula, total]

    formula, grads = _differentiate(reference.gated_activation, (x, y), ("silu",), grad)
    yield "gated_activation", ops.gated_activation(x, y, "silu"), [formula]
    yield "gated_activation_backward", ops.gated_activation_backward(grad, x, y, "silu"), grads

    product, sums = _exact(x.T) @ _exact(y), draw(64, 64, dtype=torch.float32)
    yield "matmul", ops.matmul(x.T, y, weight), [product + _exact(weight)]
    formula = _exact(sums) + product / 2
    ops.addmm_(sums, x.T, y, 0.5, False, False)
    yield "addmm_", sums, [formula]

    experts, offsets = draw(3, 64, 64), x.new_tensor([0, 7, 7, 38], dtype=torch.int32)
    formula, grads = _differentiate(reference.grouped_linear, (x, experts), (offsets,), grad)
    yield "grouped_matmul", ops.grouped_matmul(x, experts.mT, offsets), [formula]
    yield "grouped_matmul", ops.grouped_matmul(grad, experts, offsets), grads[:1]
    yield "grouped_matmul_transposed", ops.grouped_matmul_transposed(grad, x, offsets), grads[1:]

    targets = torch.arange(40, device=device)
    settings: Any = targets.cpu(), 1.0, 0.0
    formula, grads = _differentiate(reference.log_probabilities, (x,), settings, x.new_ones(40))
    yield "cross_entropy_", (ops.cross_entropy_(x, targets, 1.0, 0.0, True), x), [formula, *grads]

    query, grad, key, value = (draw(1, 80, heads, head_size) for heads in (2, 2, 1, 1))
    cos, sin = (draw(1, 80, head_size // 2 * 2) for _ in range(2))
    formula = reference.rotary(_exact(query), _exact(cos), _exact(sin))
    yield "rotary", ops.rotary(query, cos, sin, False), [formula]

    ranges = x.new_tensor([[(end - 70, end) for end in range(1, 81)]], dtype=torch.int32)
    inputs, settings = (query, key, value), (ranges.cpu(), 0.125, 0.0)
    formula, grads = _differentiate(reference.attention, inputs, settings, grad)
    saved = ops.attention(*inputs, ranges, 0.125, 0.0)
    yield "attention", saved[0], [formula]
    results = ops.attention_backward(grad, *saved, *inputs, ranges, 0.125, 0.0)
    yield "attention_backward", results, grads
    decoded, _ = ops.attention(query[:, -1:], key, value, ranges[:, -1:], 0.125, 0.0)
    yield "attention", decoded, [formula[:, -1:]]

    formula = torch.cat([_exact(each) for each in (key[:, :7], value[:, :2], key[:, 9:])], 1)
    ops.append_(key, value[:, :2], targets[7:8])
    yield "append_", key, [formula]


def _exact(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float64).requires_grad_()


def _differentiate(
    formula: Callable[..., Tensor], tensors: tuple[Tensor, ...], settings: Any, grad: Tensor
) -> tuple[Tensor, tuple[Tensor, ...]]:
    inputs = [_exact(each) for each in tensors]
    result = formula(*inputs, *settings)
    return result, torch.autograd.grad(result, inputs, _exact(grad))
