"""Linear layers in FP8 with delayed scaling: a step's scales come from the largest values of the steps before it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from conf.schema import Fp8
from ops.linear import take_over

ALIGNMENT = 16  # of every side of a product
_INPUT, _WEIGHT, _GRADIENT = range(3)
_GRADIENT_TYPES = {"hybrid": torch.float8_e5m2, "e4m3": torch.float8_e4m3fn}


class DelayedScaling(nn.Module):
    """The scales of a stage's layers, each for its input, its weight and its output's gradient."""

    scales: Tensor
    history: Tensor
    amax: Tensor

    def __init__(self, recipe: Fp8, layers: Sequence[nn.Module], device: torch.device) -> None:
        """From here on, `layers` compute in FP8."""
        super().__init__()
        self.recipe = recipe
        self.types = (torch.float8_e4m3fn, torch.float8_e4m3fn, _GRADIENT_TYPES[recipe.format])
        # A scale of one would flush most gradients to zero, so the first step only measures.
        self.is_calibrated = False
        self.scales = torch.ones(len(layers), 3, device=device)
        self.history = torch.zeros(len(layers), 3, recipe.amax_history_len, device=device)  # the newest first
        self.amax = torch.zeros(len(layers), 3, device=device)
        for index, layer in enumerate(layers):
            # Views, so that the model's state has them by the layer's name, and one update serves all.
            layer.register_buffer("fp8_scales", self.scales[index], persistent=False)
            layer.register_buffer("fp8_amax_history", self.history[index], persistent=False)
            vars(layer)["product"] = partial(_Product.apply, self, index)
            take_over(layer)

    @torch.no_grad()
    def end_step(self, number: int, groups: Sequence[dist.ProcessGroup]) -> None:
        """`groups` span the ranks that hold these layers, so that all get the scales of the whole tensors."""
        for group in groups:
            dist.all_reduce(self.amax, dist.ReduceOp.MAX, group=group)
        self.history.copy_(torch.cat([self.amax[..., None], self.history[..., :-1]], -1))
        self.amax.zero_()
        if self.is_calibrated and (number - 1) % self.recipe.interval:
            return
        self.is_calibrated = True
        amax = self.history.amax(-1) if self.recipe.amax_compute_algo == "max" else self.history[..., 0]
        for kind, dtype in enumerate(self.types):
            scales = torch.finfo(dtype).max / amax[:, kind] / 2**self.recipe.margin
            self.scales[:, kind] = scales.where(scales.isfinite() & (scales > 0), self.scales[:, kind])

    def measure(self, tensor: Tensor, index: int, kind: int) -> None:
        if self.training:
            self.amax[index, kind].clamp_(min=tensor.abs().amax().float())

    def quantise(self, tensor: Tensor, index: int, kind: int) -> Tensor:
        if not self.is_calibrated:
            return tensor
        largest = torch.finfo(self.types[kind]).max
        return (tensor.float() * self.scales[index, kind]).clamp_(-largest, largest).to(self.types[kind])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scaling: DelayedScaling, index: int, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.scaling, ctx.index = scaling, index
        scaling.measure(hidden, index, _INPUT)
        scaling.measure(weight, index, _WEIGHT)
        # The weight's gradient sums over the tokens, which makes them a side of a product too.
        rows = scaling.quantise(_aligned(hidden), index, _INPUT)
        # The weight is quantised again later: keeping a copy would undo FSDP2's sharding of it.
        ctx.save_for_backward(rows, weight)
        columns = scaling.quantise(weight, index, _WEIGHT).T
        return _multiply(rows, columns, scaling.scales[index], (_INPUT, _WEIGHT), hidden.dtype)[: len(hidden)]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        scaling, index, dtype = ctx.scaling, ctx.index, upstream.dtype
        scaling.measure(upstream, index, _GRADIENT)
        gradient, scales = scaling.quantise(_aligned(upstream), index, _GRADIENT), scaling.scales[index]
        of_hidden = of_weight = None
        if ctx.needs_input_grad[2]:
            columns = scaling.quantise(weight, index, _WEIGHT)
            of_hidden = _multiply(gradient, columns, scales, (_GRADIENT, _WEIGHT), dtype)[: len(upstream)]
        if ctx.needs_input_grad[3]:
            of_weight = _multiply(gradient.T, rows, scales, (_GRADIENT, _INPUT), dtype)
        return None, None, of_hidden, of_weight


def _aligned(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, 0, 0, -len(rows) % ALIGNMENT))


def _multiply(left: Tensor, right: Tensor, scales: Tensor, kinds: tuple[int, int], dtype: torch.dtype) -> Tensor:
    if left.dtype == dtype:
        return left @ right
    # The kernel takes the left matrix by rows, and the right one by columns.
    return torch._scaled_mm(
        left.contiguous(), right.T.contiguous().T, 1 / scales[kinds[0]], 1 / scales[kinds[1]], out_dtype=dtype
    )
