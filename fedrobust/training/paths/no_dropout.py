"""Switches off the dropout that PyTorch applies inside attention and GRU layers."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Where each function takes its probability, if not as the keyword `dropout_p`.
_POSITIONS: dict[Any, int] = {
    functional.scaled_dot_product_attention: 4,
    functional.multi_head_attention_forward: 10,
    torch.gru: 5,
}


class NoInnerDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, position = kwargs or {}, _POSITIONS.get(func)
        if func is torch.gru and torch.is_tensor(args[2]):  # packed sequences
            position = 6
        if position is not None and position < len(args):
            args = (*args[:position], 0.0, *args[position + 1 :])
        elif position is not None:
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)
