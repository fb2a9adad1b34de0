"""Tells Inductor which tensors of a traced step to store, and in which layout.

Left to itself, it writes a convolution's operand once for each kernel that reads it, and once more
with the channels first. And it works a norm's mean out again at each pixel, which makes the centred
images look so costly that it stores them too, in float32.
"""

from collections.abc import Iterator

import torch
from torch._inductor.inductor_prims import force_stride_order
from torch.fx import GraphModule, Node

# A number that is spread over this many is cheaper to load than to work out again.
MIN_SPREAD = 16
# Below this many numbers, a launch costs more than all the arithmetic.
MIN_SIZE = 1 << 16


def with_stored_operands(trace: GraphModule) -> GraphModule:
    """Change the trace in place. No value changes."""
    for node in dict.fromkeys(_worth_storing(trace)):
        readers, strides = list(node.users), torch.empty_like(node.meta["val"]).stride()
        with trace.graph.inserting_after(node):
            stored = trace.graph.call_function(force_stride_order, (node, strides))
        for reader in readers:
            reader.replace_input_with(node, stored)
    trace.recompile()
    return trace


def _worth_storing(trace: GraphModule) -> Iterator[Node]:
    for node in trace.graph.nodes:
        sources = {operand: _source(operand) for operand in node.all_input_nodes}
        if getattr(node.target, "namespace", None) == "fedrobust":
            # These are kept for the backward pass, so nothing changes them afterwards.
            yield from (it for it in sources.values() if _is_pytorchs(it))
        elif _is_pointwise(node) and _size(node) >= MIN_SIZE:
            for operand, source in sources.items():
                is_new = _is_pointwise(source) and not source.is_impure()
                if is_new and MIN_SPREAD * _size(operand) <= _size(node):
                    yield source


def _source(node: Node) -> Node:
    """Return what this is a view of."""
    while getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node


def _is_pytorchs(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "aten"


def _is_pointwise(node: Node) -> bool:
    is_tensor = torch.is_tensor(node.meta.get("val"))
    return is_tensor and torch.Tag.pointwise in getattr(node.target, "tags", ())


def _size(node: Node) -> int:
    return int(node.meta["val"].numel())
