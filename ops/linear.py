"""A linear layer's product on one rank's part of its weight: plain, in FP8 or from NF4, and with its adapter."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

Rows = Callable[[Tensor], Tensor]


class LowRank(NamedTuple):
    """A layer that has this as `low_rank` has the parameters `lora_A` and `lora_B` too."""

    scale: float
    dropout: float
    inputs: slice = slice(None)  # this rank's


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_weight(module: nn.Module, name: str) -> Tensor:
    """Unpacked, if the module has an entry for it in its `packings`."""
    weight, packing = local(getattr(module, name)), vars(module).get("packings", {}).get(name)
    return packing.unpack(weight) if packing else weight


def take_over(layer: Any) -> None:
    if "forward" not in vars(layer):  # TP has its own, which calls `linear` too
        layer.forward = lambda hidden: linear(layer, hidden, layer.bias)


def linear(layer: Any, hidden: Tensor, bias: Tensor | None, rows: Rows = lambda weight: weight) -> Tensor:
    """`rows` picks the outputs that this rank computes, of a weight that it holds whole."""
    own, flat = vars(layer), hidden.flatten(0, -2)
    if "packings" in own:
        output = _FromPacked.apply(flat, partial(_matrix, layer, rows))
    elif "product" in own:
        output = own["product"](flat, _matrix(layer, rows))
    else:
        output, bias = F.linear(flat, _matrix(layer, rows), bias), None
    if low_rank := own.get("low_rank"):
        if low_rank.dropout and layer.training:
            flat = flat * F.dropout(flat.new_ones(len(flat), layer.in_features), low_rank.dropout)[:, low_rank.inputs]
        narrow = F.linear(flat, local(layer.lora_A))
        output = torch.addmm(output, narrow, _matrix(layer, rows, "lora_B").T, alpha=low_rank.scale)
    output = output if bias is None else output + bias
    return output if flat is hidden else output.unflatten(0, hidden.shape[:-1])  # FSDP2 warns of a tower's view


def _matrix(layer: nn.Module, rows: Rows, name: str = "weight") -> Tensor:
    return rows(local_weight(layer, name)).flatten(0, -2)  # a fused weight's parts have an axis of their own


class _FromPacked(torch.autograd.Function):
    """Unpacks the frozen weight again for the backward pass, so that no whole one is kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, unpack: Callable[[], Tensor]) -> Tensor:
        ctx.unpack = unpack
        return F.linear(hidden, unpack())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream @ ctx.unpack(), None
