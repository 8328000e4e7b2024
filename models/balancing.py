"""Adds a mixture of experts' load-balancing loss in each layer where it arises, so that no stage has to pass it on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from data.batch import Batch


@dataclass(frozen=True)
class Balance:
    """One micro-batch's part. It travels with the layers' arguments, so that a later recomputation finds it."""

    members: Tensor  # [samples, tokens]: which tokens belong to each sample; padding belongs to none
    weight: float
    losses: dict[nn.Module, Tensor] = field(default_factory=dict)  # by router, so a recomputation counts once

    @classmethod
    def of(cls, batch: Batch, weight: float) -> "Balance":
        places = torch.arange(batch.input_ids.numel(), device=batch.input_ids.device)
        return cls(((batch.sample_spans[:, :1] <= places) & (places < batch.sample_spans[:, 1:])).float(), weight)


def add_balancing_loss(layer: nn.Module, router: nn.Module, imbalance: Callable[..., Tensor]) -> None:
    layer.forward = partial(_balanced, layer.forward, router, imbalance)


def _balanced(
    forward: Callable[..., Tensor],
    router: nn.Module,
    imbalance: Callable[..., Tensor],
    *args: Any,
    balance: Balance | None = None,
    **kwargs: Any,
) -> Tensor:
    if balance is None:
        return forward(*args, **kwargs)
    routed = []
    with router.register_forward_hook(lambda _, __, output: routed.append(output)):
        hidden = forward(*args, **kwargs)
    ((logits, _, chosen),) = routed
    loss = balance.weight * imbalance(logits, chosen, balance.members)
    balance.losses[router] = loss.detach()
    return _WithLoss.apply(hidden, loss)


class _WithLoss(torch.autograd.Function):
    """Gives `hidden` back. Its backward pass starts that of `loss` too."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor) -> Tensor:
        return hidden.clone()  # FSDP2 warns of a layer that returns a view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)
