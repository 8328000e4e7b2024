"""Evens out the load of experts, in each layer where it arises, so that no stage has to pass anything on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ops.eager.experts import count_tokens


@dataclass(frozen=True)
class Balance:
    """One micro-batch's part. It travels with the layers' arguments, so that a later recomputation finds it."""

    members: Tensor  # [samples, this rank's tokens]: which belong to each sample; padding belongs to none
    lengths: Tensor  # of the whole samples
    weight: float  # of the loss
    group: dist.ProcessGroup | None  # holds the samples' other tokens
    # By router, so that a recomputation counts once.
    losses: dict[nn.Module, Tensor] = field(default_factory=dict)
    loads: dict[nn.Module, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, spans: Tensor, tokens: range, weight: float, group: dist.ProcessGroup | None) -> "Balance":
        places, (starts, ends) = torch.arange(tokens.start, tokens.stop, device=spans.device), spans.split(1, 1)
        return cls(((starts <= places) & (places < ends)).float(), (ends - starts).clamp(min=1), weight, group)


def watch_router(layer: nn.Module, router: nn.Module, imbalance: Callable[..., Tensor]) -> None:
    layer.forward = partial(_balanced, layer.forward, router, imbalance)


@torch.no_grad()
def move_router_biases(
    balances: Sequence[Balance], bias: str, rate: float, groups: Sequence[dist.ProcessGroup]
) -> None:
    """DeepSeek-V3's rule: up for each expert that had less than the mean of the step's tokens, and down for more."""
    if not (routers := list(balances[0].loads)):
        return
    loads = torch.stack([torch.stack([part.loads[router] for router in routers]) for part in balances]).sum(0).int()
    for group in groups:
        dist.all_reduce(loads, group=group)
    for router, load in zip(routers, loads.long(), strict=True):
        router.get_buffer(bias).add_((load.sum() - len(load) * load).sign(), alpha=rate)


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
    counts = balance.members @ count_tokens(chosen, logits.shape[1]).float()
    balance.loads[router] = counts.sum(0).int()
    if not balance.weight:
        return hidden
    if balance.group:
        dist.all_reduce(counts, group=balance.group)
    loss = balance.weight * imbalance(logits, counts / balance.lengths, balance.members)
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
