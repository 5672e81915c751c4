"""Without gradients, torch's attention layers hide all their work in one operator. Here it is spelt out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gnnopt.compat import operators as private
from gnnopt.compat.fakes import symbolic_shape_rules

_BY_KEY = 1
"""The type of a mask [batch, keys]. Any other has an axis for the queries too."""


class NativeLayers(NamedTuple):
    linear: Callable[..., Tensor]
    layer_norm: Callable[..., Tensor]

    def functions(self) -> dict[Any, Callable[..., Any]]:
        return {private.attention_layer: self._attention, private.encoder_layer: self._encoder}

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        width: int,
        heads: int,
        weight: Tensor,
        bias: Tensor,
        out_weight: Tensor,
        out_bias: Tensor,
        mask: Tensor | None = None,
        need_weights: bool = True,
        average_attn_weights: bool = True,
        mask_type: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        with symbolic_shape_rules():
            q, k, v = (
                self.linear(x, w, b).unflatten(2, (heads, -1)).transpose(1, 2)
                for x, w, b in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
            )
            scores = (q * (width // heads) ** -0.5) @ k.transpose(2, 3)
            if mask is not None:
                scores = scores.masked_fill((mask[:, None, None] if mask_type == _BY_KEY else mask) != 0, -torch.inf)
            weights = scores.softmax(3)
            result = self.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
            return result, (weights.mean(1) if average_attn_weights else weights) if need_weights else None

    def _encoder(self, x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
        w, b, out_w, out_b, has_gelu, is_norm_first, eps, *norms = args[:11]
        w1, b1, w2, b2, mask, mask_type = (*args[11:], None, None)[:6]
        blocks: list[Callable[[Tensor], Tensor]] = [
            lambda y: self._attention(y, y, y, width, heads, w, b, out_w, out_b, mask, False, True, mask_type)[0],
            lambda y: self.linear((F.gelu if has_gelu else F.relu)(self.linear(y, w1, b1)), w2, b2),
        ]
        for block, norm in zip(blocks, (norms[:2], norms[2:]), strict=True):
            if is_norm_first:
                x = x + block(self.layer_norm(x, [width], *norm, eps))
            else:
                x = self.layer_norm(x + block(x), [width], *norm, eps)
        return x
