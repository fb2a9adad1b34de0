"""A convolution with weights per user, as operators that vmap, autograd and Inductor know."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedrobust.training.paths.base import UnsupportedError
from fedrobust.training.paths.compiled import launches
from fedrobust.training.paths.fused.gpu.launches import Launch

# Of a result's size. Rounding it to bf16 moves it by about a tenth of this.
TOLERANCE = 0.02


class _Geometry(NamedTuple):
    images: tuple[int, ...]
    weights: tuple[int, ...]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dtype: torch.dtype


class Convolutions:
    """Stands in for `torch.conv2d` under vmap, and leaves to it what the kernels do not cover."""

    def __init__(self) -> None:
        self._met: dict[_Geometry, None] = {}

    def __call__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> Tensor:
        is_plain = _pair(dilation) == (1, 1) and groups == 1 and input.ndim == 4
        if is_plain and padding == "same" and all(side % 2 for side in weight.shape[2:]):
            padding = [side // 2 for side in weight.shape[2:]]
        padding = 0 if padding == "valid" else padding
        if torch.is_autocast_enabled(input.device.type):
            dtype = torch.get_autocast_dtype(input.device.type)
            input, weight = input.to(dtype), weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        if isinstance(padding, str) or not is_plain:
            return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
        geometry = _Geometry(input.shape, weight.shape, _pair(stride), _pair(padding), input.dtype)
        self._met[geometry] = None
        outputs = _of_one_user(input, weight, geometry.stride, geometry.padding)
        return outputs if bias is None else outputs + bias[:, None, None]

    def forget(self) -> None:
        self._met.clear()

    def check(self, device: torch.device) -> None:
        """Hold each convolution that was met, and its gradients, to PyTorch's own."""
        generator = torch.Generator().manual_seed(0)

        def random(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            return torch.randn(shape, generator=generator).to(device, dtype)

        for *shapes, stride, padding, dtype in self._met:
            operands = [random((2, *shape), dtype).requires_grad_() for shape in shapes]
            ours = torch.vmap(_of_one_user, (0, 0, None, None))(*operands, stride, padding)
            users = zip(*(it.float() for it in operands), strict=True)
            theirs = torch.stack([torch.conv2d(x, w, None, stride, padding) for x, w in users])
            errors = random(ours.shape, dtype)
            found, expected = (
                (it.detach(), *torch.autograd.grad(it, operands, errors)) for it in (ours, theirs)
            )
            for first, second in zip(found, expected, strict=True):
                if not (first.float() - second).norm() <= TOLERANCE * second.float().norm():
                    raise UnsupportedError(
                        f"its convolution is wrong for weights {tuple(shapes[1])}"
                    )


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


@torch.library.custom_op("fedrobust::conv2d", mutates_args=())
def _of_one_user(images: Tensor, weights: Tensor, stride: list[int], padding: list[int]) -> Tensor:
    return torch.conv2d(images, weights, None, stride, padding)


@_of_one_user.register_vmap
def _of_all_users(
    info: Any, axes: Any, images: Tensor, weights: Tensor, stride: list[int], padding: list[int]
) -> tuple[Tensor, int]:
    users = info.batch_size
    images = images.expand(users, *images.shape) if axes[0] is None else images.movedim(axes[0], 0)
    if axes[1] is None:  # frozen weights, for which all users' examples are one batch
        outputs = torch.conv2d(images.flatten(0, 1), weights, None, stride, padding)
        return outputs.unflatten(0, (users, -1)), 0
    images = images.permute(0, 1, 3, 4, 2).contiguous()
    weights = weights.movedim(axes[1], 0).permute(0, 3, 4, 2, 1).contiguous()
    return _convolve(images, weights, stride, padding).permute(0, 1, 4, 2, 3), 0


def _operator(plan: Callable[..., Launch], arguments: str) -> Any:
    """Register a launch as an operator. Its last tensor is the result."""

    def run(*given: Any) -> Tensor:
        launch = plan(*given)
        launch.run(users=len(launch.arguments[0]))
        return launch.arguments[-1]

    schema = f"({arguments}, int[] stride, int[] padding) -> Tensor"
    operator = torch.library.custom_op(
        f"fedrobust::{plan.__name__}", run, mutates_args=(), schema=schema
    )
    operator.register_fake(lambda *given: plan(*given).arguments[-1])
    return operator


_convolve = _operator(launches.convolve, "Tensor images, Tensor weights")
_image_gradient = _operator(launches.image_gradient, "Tensor errors, Tensor weights, int[] shape")
_weight_gradient = _operator(launches.weight_gradient, "Tensor images, Tensor errors, int[] shape")


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = inputs[2:]


def _backward(ctx: Any, errors: Tensor) -> tuple[Tensor | None, ...]:
    (images, weights), errors = ctx.saved_tensors, errors.contiguous()
    of_images = None
    if ctx.needs_input_grad[0]:
        of_images = _image_gradient(errors, weights, images.shape, *ctx.geometry)
    partials = _weight_gradient(images, errors, weights.shape, *ctx.geometry)
    return of_images, partials.sum(dim=1), None, None


_convolve.register_autograd(_backward, setup_context=_keep)
