"""What the layers remember while they generate.

Prompts pass as training's packs do, each once, however many rows continue it. After that a pass is a pack of one token
for each row. So every layout that trains can decode.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from ops.eager.attention import Pattern
from ops.eager.delta_net import chunked_rule, stepwise_rule
from ops.heads import attend_fitted


class Cache:
    def __init__(self, lengths: list[int], new_tokens: int, device: torch.device) -> None:
        """`lengths` are those of each row's prompt."""
        self.places = torch.tensor(lengths).to(device)  # of each row's next token
        self.longest, self.room = max(lengths), max(lengths) + new_tokens
        self.filling: list[slice] | None = []  # the rows of each prompt in the pack at hand; None once they decode
        self.states: dict[Any, Tensor] = {}
        self.stock: Any = None  # transformers' own cache, for a model that runs by its own code

    def advance(self) -> None:
        """After the last pack of prompts, and after each new token."""
        if self.filling is None:
            self.places, self.longest = self.places + 1, self.longest + 1
        self.filling = None

    def keep(self, rows: list[int]) -> None:
        kept = torch.tensor(rows).to(self.places.device)
        self.places = self.places[kept]
        for key, state in self.states.items():
            self.states[key] = state[kept]
        if self.stock is not None:
            self.stock.reorder_cache(kept)

    def attend(
        self,
        layer: Any,
        kernel: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        pattern: Pattern,
        slopes: Sequence[float],
    ) -> Tensor:
        count, device, stored = len(self.places), query.device, []
        for kind, new in enumerate((key[0], value[0])):
            stored.append(state := self._state((layer, kind), new, new.shape[1], self.room, new.shape[2]))
            for rows, tokens in self._prompts(pattern.lengths):
                state[rows, :, : tokens.stop - tokens.start] = new[tokens].transpose(0, 1)
            if self.filling is None:
                state[torch.arange(count, device=device), :, self.places] = new[:count]
        if self.filling is not None:
            return attend_fitted(kernel, query, key, value, pattern, slopes)
        back = (self.places[:, None] - torch.arange(self.longest + 1, device=device))[:, None, None]
        mask = (back >= 0) & (back < (pattern.window or self.room))
        if slopes:
            bias = -back * torch.tensor(slopes, device=device).view(key.shape[2], -1, 1)
            mask = bias.masked_fill(~mask, -torch.inf).to(query.dtype)
        # The queries that share a key head stand as its tokens, so no key is repeated.
        grouped = query[0, :count].unflatten(1, (key.shape[2], -1))
        keys, values = (state[:, :, : self.longest + 1] for state in stored)
        output = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=pattern.scale)
        return _as_pack(output.flatten(1, 2), query)

    def convolve(
        self, layer: Any, kernel: Any, hidden: Tensor, weight: Tensor, activation: str, lengths: list[int]
    ) -> Any:
        width = weight.shape[1]
        recent = self._state(layer, hidden, width, len(weight))
        for rows, tokens in self._prompts(lengths):
            recent[rows] = F.pad(hidden[0, tokens][-width:], (0, 0, width, 0))[-width:]
        if self.filling is not None:
            return kernel(hidden, weight, activation, lengths)
        recent.copy_(torch.cat([recent[:, 1:], hidden[0, : len(recent), None]], 1))
        return _as_pack(ACT2FN[activation]((recent * weight.T).sum(1)), hidden)

    def delta_rule(self, layer: Any, *inputs: Any) -> Tensor:
        *heads, lengths = inputs
        key, value = heads[1:3]
        state = self._state(layer, key.float(), value.shape[2], key.shape[3], value.shape[3])
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        if self.filling is None:
            output, last = stepwise_rule(
                *(part[0, : len(state), None] for part in heads), initial_state=state, **options
            )
            state.copy_(last)
            return _as_pack(output[:, 0], value)
        outputs = torch.zeros_like(value)
        for rows, tokens in self._prompts(lengths):
            outputs[:, tokens], state[rows] = chunked_rule(*(part[:, tokens] for part in heads), **options)
        return outputs

    def _state(self, key: Any, like: Tensor, *shape: int) -> Tensor:
        if key not in self.states:
            self.states[key] = like.new_zeros(len(self.places), *shape)
        return self.states[key]

    def _prompts(self, lengths: list[int]) -> Iterator[tuple[slice, slice]]:
        start = 0
        for rows, length in zip(self.filling or (), lengths, strict=False):  # a pack may end on padding
            yield rows, slice(start, start + length)
            start += length


def _as_pack(rows: Tensor, like: Tensor) -> Tensor:
    """With the padding that made the pack divide evenly."""
    return F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, like.shape[1] - len(rows)))[None]
