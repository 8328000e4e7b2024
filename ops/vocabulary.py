"""An adapter on a frozen embedding or head: a few rows that train, or LoRA. Neither needs the whole weight's gradient.

A module that has `token_ids` has the parameter `token_rows` too, which every TP rank holds whole.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.device import upload
from ops.linear import local
from ops.low_rank import MAGNITUDE, HeadChange

TOKEN_ROWS = "token_rows"


def with_token_rows(embedding: Any, ids: Tensor, vectors: Tensor) -> Tensor:
    """`vectors` are what the frozen weight gives for `ids`."""
    if not (tokens := vars(embedding).get("token_ids")):
        return vectors
    is_trained, slots = (ids[..., None] == _on(ids.device, tokens)).max(-1)
    padding = tokens.index(embedding.padding_idx) if embedding.padding_idx in tokens else None
    rows = F.embedding(slots, local(embedding.token_rows), padding) * getattr(embedding, "embed_scale", 1)
    return torch.where(is_trained[..., None], rows.to(vectors.dtype), vectors)


def with_low_rank(embedding: Any, ids: Tensor, vectors: Tensor, padding: int | None) -> Tensor:
    """`ids` and `padding` count from this rank's first row. As in PEFT, there is no dropout here."""
    if not (low_rank := vars(embedding).get("low_rank")):
        return vectors
    first, second = local(embedding.lora_A), local(embedding.lora_B)
    added = F.linear(F.embedding(ids, first.T, padding) * low_rank.scale, second) * getattr(embedding, "embed_scale", 1)
    vectors = vectors + added.to(vectors.dtype)
    if MAGNITUDE not in embedding._parameters:
        return vectors
    factor = low_rank.magnified(local(embedding.lora_magnitude), local(embedding.weight).T, first, second)
    return (vectors * factor).to(vectors.dtype)


def adapted_head(head: Any, weight: Tensor, first_id: int, hidden: Tensor) -> tuple[Tensor, HeadChange | None]:
    """`weight` is this rank's part of the frozen head, from `first_id` on."""
    if not (low_rank := vars(head).get("low_rank")):
        return weight, changed_rows(head, weight, first_id)
    first, second = local(head.lora_A), local(head.lora_B)
    if MAGNITUDE in head._parameters:  # whose gradient is as much work as the whole weight's
        factor = low_rank.magnified(local(head.lora_magnitude), weight, first, second)
        return torch.addmm(weight, second, first, alpha=low_rank.scale) * factor[:, None].to(weight.dtype), None
    mask = F.dropout(torch.ones_like(hidden), low_rank.dropout) if head.training and low_rank.dropout else None
    return weight, HeadChange(low_rank.scale * first, second=second, mask=mask)


def changed_rows(head: Any, weight: Tensor, first_id: int) -> HeadChange | None:
    """This rank may hold none of the tokens."""
    if not (tokens := vars(head).get("token_ids")):
        return None
    slots = [slot for slot, token in enumerate(tokens) if 0 <= token - first_id < len(weight)]
    columns = _on(weight.device, [tokens[slot] - first_id for slot in slots])
    rows = getattr(head, "effective", lambda rows: rows)(local(head.token_rows).to(weight.dtype))
    return HeadChange(rows.index_select(0, _on(weight.device, slots)) - weight.index_select(0, columns), columns)


def _on(device: torch.device, numbers: list[int]) -> Tensor:
    return upload(torch.tensor(numbers, dtype=torch.long, device="cpu"), device)
