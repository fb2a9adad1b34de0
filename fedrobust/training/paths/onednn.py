"""The per-user loop, with its large matrix products done by oneDNN.

PyTorch gives float32 products to MKL, which on AMD's processors leaves AVX-512 unused. oneDNN,
which PyTorch also ships, is over twice as fast there.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedrobust.models.constants import Constant
from fedrobust.training.paths.base import Workload
from fedrobust.training.paths.loop import LoopPath

# Below these, the detour through Python and a kernel for each new shape take back the gain.
SMALLEST_PRODUCT = 1 << 24
SMALLEST_WEIGHT = 1 << 16
NARROWEST_SIDE = 16


class OneDnnPath(LoopPath):
    name = "per-user loop with oneDNN"

    def _copy_model(self) -> None:
        super()._copy_model()
        self._has_encoder = any(
            isinstance(it, nn.TransformerEncoder) for it in self.module.modules()
        )

    def arithmetic(self) -> AbstractContextManager[object]:
        # In evaluation an encoder zeroes padded positions, but not under a function mode.
        parts = self.module.modules() if self._has_encoder else ()
        if any(isinstance(it, nn.TransformerEncoder) and not it.training for it in parts):
            return nullcontext()
        return _LargeProducts()


def gains_from_onednn(workload: Workload) -> bool:
    examples = workload.examples
    if examples.device.type != "cpu" or workload.precision == "bf16" or workload.format_1:
        return False
    rows = workload.batch_size * (math.prod(examples.shape) if examples.are_tokens else 1)
    without_products = nn.RNNBase | nn.Embedding | nn.EmbeddingBag
    layers = (it for it in workload.module.modules() if not isinstance(it, without_products))
    weights = (it for layer in layers for it in layer.parameters(recurse=False))
    return any(_is_large(rows, weight) for weight in weights) and mkl_is_slow_here()


def mkl_is_slow_here() -> bool:
    from llvmlite.binding import get_host_cpu_name  # slow to import, and no GPU run needs it

    backends = torch.backends
    return (
        get_host_cpu_name().startswith("znver")
        and backends.cpu.get_cpu_capability() == "AVX512"
        and backends.mkl.is_available()
        and backends.mkldnn.is_available()
    )


def _is_large(rows: int, weight: Tensor) -> bool:
    return (
        weight.ndim == 2
        and min(weight.shape) >= NARROWEST_SIDE
        and weight.numel() >= SMALLEST_WEIGHT
        and rows * weight.numel() >= SMALLEST_PRODUCT
    )


class _Linear(torch.autograd.Function):
    """`x @ weight.T + bias`, for a matrix x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        wants_x, wants_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None)
        # oneDNN has quick kernels only for a weight that is dense, by rows or by columns.
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, dense, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (errors,) = ctx.saved_tensors, gradients
        of_x = None if weight is None else _product(errors, weight.T)
        of_weight = None
        if x is not None:
            # The first operand gets copied in its transposed order, so that is the smaller one.
            is_wider = errors.shape[1] > x.shape[1]
            of_weight = _product(x.T, errors.T).T if is_wider else _product(errors.T, x.T)
        return of_x, of_weight, errors.sum(0) if ctx.needs_input_grad[2] else None


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Linear.apply(x, weight, bias)  # type: ignore[no-untyped-call, unused-ignore]


class _LargeProducts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_product = func in _AS_LINEAR and not kwargs
        if is_product and _suits(*(operands := _AS_LINEAR[func](*args))):
            x, weight, bias = operands
            flat = _product(x.reshape(-1, x.shape[-1]), weight, bias)
            return flat.view(*x.shape[:-1], len(weight))
        return func(*args, **kwargs or {})


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = [x, weight] if bias is None else [x, weight, bias]
    return (
        all(_is_plain(tensor) for tensor in tensors)
        and _is_large(math.prod(x.shape[:-1]), weight)
        and x.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        # An activation checkpoint would redo the product with PyTorch's, which saves other tensors.
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    )


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter, Constant)
        and tensor.dtype == torch.float32
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def _of_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Any, ...]:
    return x, weight, bias


def _of_matmul(x: Tensor, matrix: Tensor) -> tuple[Any, ...]:
    return x, matrix.T if matrix.ndim == 2 else matrix, None


def _of_addmm(bias: Tensor, x: Tensor, matrix: Tensor) -> tuple[Any, ...]:
    return x, matrix.T, bias


# Each puts a function's arguments in the order of `linear`. GPT-2's layers call `addmm`.
_AS_LINEAR: dict[Any, Callable[..., tuple[Any, ...]]] = {
    functional.linear: _of_linear,
    torch.matmul: _of_matmul,
    Tensor.matmul: _of_matmul,
    torch.addmm: _of_addmm,
}
