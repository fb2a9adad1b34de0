"""Reads a chain of blocks from what a model's `forward` does, whatever its class is called."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from fedrobust._util.errors import first_line
from fedrobust.models.behaviour import has_hooks
from fedrobust.models.state import trainable
from fedrobust.training.paths.base import UnsupportedError, own_generator
from fedrobust.training.paths.fused.blocks import Block, Dropout, Layer

LARGEST_POOL = 4
_RELUS = {nn.ReLU, functional.relu, torch.relu, "relu"}
_POOLS = {nn.MaxPool2d, functional.max_pool2d, torch.max_pool2d}
_RESHAPES = {nn.Flatten, torch.flatten, torch.reshape, "flatten", "view", "reshape"}
_CHANNEL_DROPOUTS = {nn.Dropout2d, functional.dropout2d}
_DROPOUTS = {nn.Dropout, functional.dropout, *_CHANNEL_DROPOUTS}
_LOG_SOFTMAXES = {nn.LogSoftmax, functional.log_softmax, torch.log_softmax, "log_softmax"}
_SHAPE_QUERIES = {getattr, operator.getitem, "size"}
_POOL_DEFAULTS = {"kernel_size": 0, "stride": None, "padding": 0, "dilation": 1, "ceil_mode": False}
_DROPOUT_DEFAULTS = {"p": 0.5, "training": True}
_LOG_SOFTMAX_DEFAULTS = {"dim": None, "dtype": None}
_PROBE_EXAMPLES = 3


def trace_layers(module: nn.Module, example: torch.Tensor) -> list[Layer]:
    """Return the model's layers, or raise `UnsupportedError` naming what stands in the way."""
    if has_hooks(module):
        raise UnsupportedError("the model has hooks")
    if type(module) is nn.Linear:
        return [replace(layer, source="") for layer in trace_layers(nn.Sequential(module), example)]
    layers = _trace(module.train(), example)
    if [replace(layer, dropouts=()) for layer in layers] != _trace(module.eval(), example):
        raise UnsupportedError("the model differs between training and evaluation")
    used = [f"{layer.source}.weight" for layer in layers]
    used += [f"{layer.source}.bias" for layer in layers if layer.block.bias]
    if sorted(used) != sorted(trainable(module)):
        raise UnsupportedError("the model has frozen, tied or unused parameters")
    if not layers[-1].block.is_linear:
        raise UnsupportedError("the last layer is not linear")
    return layers


def _trace(module: nn.Module, example: torch.Tensor) -> list[Layer]:
    try:
        reader = _ChainReader(fx.symbolic_trace(module))
    except Exception as error:
        raise UnsupportedError(f"forward cannot be traced: {first_line(error)}") from error
    with torch.no_grad(), own_generator(example.device):
        reader.run(example.expand(_PROBE_EXAMPLES, *example.shape).contiguous())
    return reader.layers


class _ChainReader(fx.Interpreter):
    """Runs the traced graph once, folding each operation into the chain."""

    def __init__(self, traced: fx.GraphModule) -> None:
        super().__init__(traced)
        self.extra_traceback = False
        self.layers: list[Layer] = []
        self._tip: fx.Node | None = None
        self._dropouts: list[Dropout] = []  # since the last layer

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        part = self.fetch_attr(str(n.target)) if n.op == "call_module" else None
        operation = n.target if part is None else type(part)
        label = getattr(operation, "__name__", operation)
        if operation in _SHAPE_QUERIES and not isinstance(result, torch.Tensor):
            return result
        if n.op == "placeholder":
            self._tip = self._tip or n
            return result
        if not n.args or n.args[0] is not self._tip:
            raise UnsupportedError(f"{label} is not part of a single chain of layers")
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        shape = args[0].shape[1:]

        def options(defaults: dict[str, Any]) -> dict[str, Any]:
            given = dict(zip(defaults, args[1:], strict=False)) | kwargs
            return defaults | (vars(part) if part else given)

        if n.op == "output":
            if self._dropouts:
                raise UnsupportedError("no kernel for dropout after the last layer")
        elif self.layers and self.layers[-1].log_softmax:
            raise UnsupportedError(f"no kernel for {label} after log_softmax")
        elif operation is nn.Conv2d:
            self._append(_convolution(part, shape), n)
        elif operation is nn.Linear and part is not None and len(shape) == 1:
            block = Block(1, 1, shape[0], part.out_features, bias=part.bias is not None)
            if not self.layers and any(dropout.whole_channels for dropout in self._dropouts):
                raise UnsupportedError("no kernel for dropping channels before a first Linear")
            self._append(block, n)
        elif operation in _RELUS and self.layers:
            # A ReLU commutes with max-pooling, dropout and reshaping, so its place is free.
            self._amend(relu=True)
        elif operation in _POOLS and self.layers and self.layers[-1].block.pool == 1:
            # Dropping whole channels commutes with pooling, but dropping single units does not.
            if not all(dropout.whole_channels for dropout in self._dropouts):
                raise UnsupportedError("no kernel for dropout before pooling")
            self._amend(pool=_pool_size(options(_POOL_DEFAULTS)))
        elif operation in _DROPOUTS:
            whole_channels = operation in _CHANNEL_DROPOUTS
            self._dropouts += _dropout(options(_DROPOUT_DEFAULTS), whole_channels, shape)
        elif operation in _LOG_SOFTMAXES and self.layers and len(shape) == 1:
            _require_plain_log_softmax(options(_LOG_SOFTMAX_DEFAULTS))
            self.layers[-1] = replace(self.layers[-1], log_softmax=True)
        elif operation in _RESHAPES and result.shape == (_PROBE_EXAMPLES, math.prod(shape)):
            pass
        elif operation is not nn.Identity:
            raise UnsupportedError(f"no kernel for {label} in this position")
        self._tip = n
        return result

    def _append(self, block: Block, node: fx.Node) -> None:
        self.layers.append(Layer(block, str(node.target), tuple(self._dropouts)))
        self._dropouts.clear()

    def _amend(self, **changes: Any) -> None:
        last = self.layers[-1]
        self.layers[-1] = replace(last, block=replace(last.block, **changes))


def _convolution(conv: Any, shape: torch.Size) -> Block:
    plain = conv.stride == conv.dilation == (1, 1) and conv.groups == 1
    if not plain or conv.padding_mode != "zeros" or len(shape) != 3:
        raise UnsupportedError("a convolution has a stride, dilation, groups or non-zero padding")
    left, right, top, bottom = conv._reversed_padding_repeated_twice
    if (left, top) != (right, bottom):
        raise UnsupportedError("a convolution pads one side more than the other")
    channels, height, width = shape
    rows, columns = conv.kernel_size
    return Block(
        height, width, channels, conv.out_channels, rows, columns, top, left,
        bias=conv.bias is not None,
    )  # fmt: skip


def _dropout(options: dict[str, Any], whole_channels: bool, shape: torch.Size) -> list[Dropout]:
    """Return no dropout where it is switched off."""
    chance = options["p"]
    if not (options["training"] and chance):
        return []
    if chance == 1 or (whole_channels and len(shape) != 3):
        raise UnsupportedError("dropout drops everything, or channels of what is not an image")
    return [Dropout(float(chance), whole_channels)]


def _require_plain_log_softmax(options: dict[str, Any]) -> None:
    if options["dim"] not in (1, -1, None) or options["dtype"] is not None:
        raise UnsupportedError("log_softmax is not over the classes, or changes the type")


def _pool_size(options: dict[str, Any]) -> int:
    def sides(name: str) -> set[int]:
        value = options[name]
        return {value} if isinstance(value, int) else set(value or ())

    size, *other_sides = sides("kernel_size") | sides("stride")
    plain = sides("padding") == {0} and sides("dilation") == {1} and not options["ceil_mode"]
    if other_sides or not plain or size > LARGEST_POOL:
        raise UnsupportedError(f"pooling must tile the image in squares of up to {LARGEST_POOL}")
    return size
