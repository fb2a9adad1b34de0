"""Attention with dropout, which PyTorch applies where no stand-in can reach it."""

import inspect
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedrobust.training.paths.base import UnsupportedError
from fedrobust.training.paths.vmap.dropout import Dropout

_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)


def scaled_dot_product(
    dropout: Dropout,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (
            it.repeat_interleave(query.size(-3) // it.size(-3), -3) for it in (key, value)
        )
    if is_causal:
        shape = query.size(-2), key.size(-2)
        attn_mask = torch.ones(shape, dtype=torch.bool, device=query.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = _additive(~attn_mask)
    return dropout(_weights(query, key, attn_mask, scale), dropout_p) @ value


def multi_head(dropout: Dropout, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Takes what `nn.MultiheadAttention` passes on, with axes (position, example, feature)."""
    given = _multi_head_arguments(args, kwargs)
    extras = given.bias_k, given.static_k, given.static_v
    if given.add_zero_attn or given.query.ndim != 3 or any(it is not None for it in extras):
        raise UnsupportedError("an attention layer with dropout adds keys, or has no batch axis")

    matrices = given.q_proj_weight, given.k_proj_weight, given.v_proj_weight
    if not given.use_separate_proj_weight:
        matrices = given.in_proj_weight.chunk(3)
    biases = [None] * 3 if given.in_proj_bias is None else given.in_proj_bias.chunk(3)
    query, key, value = (
        functional.linear(x, matrix, bias).unflatten(2, (given.num_heads, -1)).permute(1, 2, 0, 3)
        for x, matrix, bias in zip(
            (given.query, given.key, given.value), matrices, biases, strict=True
        )
    )
    masks = []
    if given.attn_mask is not None:
        mask = _additive(given.attn_mask)
        masks.append(mask.unflatten(0, (-1, given.num_heads)) if mask.ndim == 3 else mask)
    if given.key_padding_mask is not None:
        masks.append(_additive(given.key_padding_mask)[:, None, None])
    both = sum(masks[1:], masks[0]) if masks else None
    weights = dropout(_weights(query, key, both, None), given.dropout_p)
    heads = (weights @ value).permute(2, 0, 1, 3).flatten(2)
    outputs = functional.linear(heads, given.out_proj_weight, given.out_proj_bias)
    if not given.need_weights:
        return outputs, None
    return outputs, weights.mean(dim=1) if given.average_attn_weights else weights


STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.scaled_dot_product_attention: scaled_dot_product,
    functional.multi_head_attention_forward: multi_head,
}


def drops(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call applies dropout. If not, vmap runs PyTorch's own function."""
    if func is functional.scaled_dot_product_attention:
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    given = _multi_head_arguments(args, kwargs)
    return bool(given.training and given.dropout_p)


def _multi_head_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> SimpleNamespace:
    bound = _MULTI_HEAD.bind(*args, **kwargs)
    bound.apply_defaults()
    return SimpleNamespace(**bound.arguments)


def _additive(mask: Tensor) -> Tensor:
    """In a boolean mask, true hides a position."""
    return torch.where(mask, -math.inf, 0.0) if mask.dtype == torch.bool else mask


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.mT
    if mask is None:
        return scores.softmax(dim=-1)
    # A query that may see nothing gets zeros in place of NaN, as in PyTorch.
    sees = (mask != -math.inf).any(dim=-1, keepdim=True)
    return ((scores + torch.where(sees, mask, 0.0)).softmax(dim=-1) * sees).to(scores.dtype)
