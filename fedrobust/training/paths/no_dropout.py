"""Switches dropout off, also inside attention and recurrent layers."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Where each function takes its probability, if not as the keyword `dropout_p`.
_POSITIONS: dict[Any, int] = {
    functional.scaled_dot_product_attention: 4,
    functional.multi_head_attention_forward: 10,
    torch.gru: 5,
    torch.lstm: 5,
}


class NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.dropout, functional.dropout2d):
            return args[0]
        kwargs, position = kwargs or {}, _POSITIONS.get(func)
        if func in (torch.gru, torch.lstm) and not isinstance(args[3], bool):  # packed sequences
            position = 6
        if position is not None and position < len(args):
            args = (*args[:position], 0.0, *args[position + 1 :])
        elif position is not None:
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)
