"""Stand-ins that let a model run on images whose channels are stored last, as the kernels' are."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    """PyTorch's gives such a mean new strides in place, which vmap would do user by user."""
    if output_size in (1, (1, 1), [1, 1]):
        return input.mean((-2, -1), keepdim=True)
    return functional.adaptive_avg_pool2d(input, output_size)


def view(tensor: Tensor, *shape: Any, **named: Any) -> Tensor:
    """Models flatten their images so, which in this layout takes a copy."""
    if named or isinstance(shape[0], torch.dtype):
        return tensor.view(*shape, **named)
    return tensor.reshape(*shape)
