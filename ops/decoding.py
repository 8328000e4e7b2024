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

from ops.device import upload
from ops.eager.attention import Pattern, weigh
from ops.eager.delta_net import chunked_rule, stepwise_rule
from ops.heads import attend_fitted

_GROWTH = 64  # tokens; attention reads the keys whole, since a slice of them would be copied first on an NPU


class Cache:
    def __init__(self, lengths: list[int], device: torch.device) -> None:
        """`lengths` are those of each row's prompt."""
        self.places = upload(torch.tensor(lengths), device)  # of each row's next token
        self.longest = max(lengths)
        self.filling: list[slice] | None = []  # the rows of each prompt in the pack at hand; None once they decode
        self.states: dict[Any, Tensor] = {}
        self.shared: dict[Any, Tensor] = {}  # indices and masks, which one pass's layers have in common
        self.turns: dict[Any, int] = {}  # how often each layer has attended in the pass at hand
        self.stock: Any = None  # transformers' own cache, for a model that runs by its own code

    def advance(self) -> None:
        """After the last pack of prompts, and after each new token."""
        if self.filling is None:
            self.places, self.longest = self.places + 1, self.longest + 1
        self.filling, self.shared, self.turns = None, {}, {}

    def keep(self, rows: list[int]) -> None:
        kept = upload(torch.tensor(rows), self.places.device)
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
        count, heads, room = self.places.shape[0], key.shape[2], self.longest + _GROWTH - self.longest % _GROWTH
        turn = self.turns[layer] = self.turns.get(layer, 0) + 1
        stored = [self._with_room((layer, turn, kind), new, room) for kind, new in enumerate((key, value))]
        if self.filling is not None:
            for state, new in zip(stored, (key[0], value[0]), strict=True):
                for rows, tokens in self._prompts(pattern.lengths):
                    state[rows, :, : tokens.stop - tokens.start] = new[tokens].transpose(0, 1)
            return attend_fitted(kernel, query, key, value, pattern, slopes)
        if heads not in self.shared:
            starts = torch.arange(0, count * heads * room, room, device=key.device).view(count, heads)
            self.shared[heads] = (starts + self.places[:, None])[None]
        is_padded = key.shape[1] > count
        for state, new in zip(stored, (key, value), strict=True):
            state.view(-1, state.shape[3]).index_put_((self.shared[heads],), new[:, :count] if is_padded else new)
        # The queries that share a key head stand as its tokens, so no key is repeated.
        grouped = (query[:, :count] if is_padded else query).reshape(count, heads, -1, query.shape[3])
        if (name := (grouped.shape[1:3], pattern.window, *slopes)) not in self.shared:
            self.shared[name] = self._mask(grouped, room, pattern.window, slopes)
        if pattern.cap or pattern.sinks is not None:
            sinks = None if pattern.sinks is None else pattern.sinks.view(heads, -1, 1)
            weights = weigh((grouped @ stored[0].mT).float() * pattern.scale, self.shared[name], pattern.cap, sinks)
            output = weights.to(value.dtype) @ stored[1]
        else:
            output = F.scaled_dot_product_attention(
                grouped, stored[0], stored[1], self.shared[name], scale=pattern.scale
            )
        output = output.reshape(1, count, query.shape[2], -1)
        return _as_pack(output[0], query) if is_padded else output

    def _with_room(self, name: Any, new: Tensor, room: int) -> Tensor:
        state = self._state(name, new, new.shape[2], room, new.shape[3])
        if state.shape[2] < room:
            state = self.states[name] = F.pad(state, (0, 0, 0, room - state.shape[2]))
        return state

    def _mask(self, queries: Tensor, room: int, window: int | None, slopes: Sequence[float]) -> Tensor:
        back = (self.places[:, None] - torch.arange(room, device=queries.device))[:, None, None]
        seen = (back >= 0) & (back < (window or room))
        if not slopes:
            return seen.repeat(1, 1, queries.shape[2], 1)  # an NPU's attention broadcasts no mask over the queries
        bias = -back * upload(torch.tensor(slopes), queries.device).view(*queries.shape[1:3], 1)
        return bias.masked_fill(~seen, -torch.inf).to(queries.dtype)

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
