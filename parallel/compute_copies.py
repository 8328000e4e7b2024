"""Mixed precision for ranks that share their weights with no other, and so need none of FSDP2's buffers and hooks.

From the first pass after an update until `release`, plain local tensors in the run's precision stand in the weights'
places. Their gradients are summed in fp32: a matrix's as soon as it is there, and those of the many small weights
together, after each backward pass. Layers that read one input get their weights side by side, to run as one layer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.autograd import Variable
from torch.distributed.tensor import DTensor

from ops.fused_layers import FusedLayers, can_fuse
from ops.linear import local
from parallel.shards import as_shard_of


class ComputeCopies:
    def __init__(self, root: nn.Module, dtype: torch.dtype) -> None:
        self.copies: dict[nn.Parameter, nn.Parameter] = {}
        self.sums: dict[nn.Parameter, Tensor] = {}
        self.joined_sums: dict[tuple[int, ...], Tensor] = {}  # by the places in `small` of those with a gradient
        self.is_shown = False
        self.fused: list[FusedLayers] = []
        adjoined: dict[Tensor, Tensor] = {}
        for module in root.modules():
            if (layers := vars(module).get("joined")) and module is layers[0] and can_fuse(layers):
                adjoined |= _adjoin(layers, dtype)
                self.fused.append(vars(module)["fused"])
        for weight in root.parameters():
            own = local(weight.detach())
            if own.dtype != dtype or isinstance(weight, DTensor):
                copy = own if own.dtype == dtype else adjoined.get(weight)
                copy = torch.empty_like(own, dtype=dtype) if copy is None else copy
                self.copies[weight] = nn.Parameter(copy, weight.requires_grad)
        self.places = [
            (module._parameters, name, weight)
            for module in root.modules()
            for name, weight in module._parameters.items()
            if weight in self.copies
        ]
        self.casts = [(copy.data, local(w.detach())) for w, copy in self.copies.items() if w.dtype != dtype]
        self.storages = [(copy.untyped_storage(), copy.untyped_storage().nbytes()) for copy, _ in self.casts]
        names = {weight: name for _, name, weight in self.places if weight.requires_grad}
        self.small = [(w, self.copies[w]) for w, name in names.items() if w.ndim < 2 or name.startswith("lora_")]
        for weight in names.keys() - dict(self.small).keys():
            self.copies[weight].register_post_accumulate_grad_hook(partial(self._add_gradient, weight))
        self._free()
        root.register_forward_pre_hook(self._show)
        root.register_forward_hook(self._watch_backward)

    def sum_of(self, weight: Any) -> tuple[Callable[[], Tensor | None], Callable[[Tensor], None]]:
        """How to get and to put a weight's summed gradient."""
        if weight not in self.copies:
            return partial(getattr, weight, "grad"), partial(setattr, weight, "grad")
        return partial(self.sums.get, weight), partial(self.sums.__setitem__, weight)

    def release(self) -> None:
        """Put the weights back, with their gradients."""
        if not self.is_shown:
            return
        self.is_shown = False
        for parameters, name, weight in self.places:
            parameters[name] = weight
        self._free()
        adapters: list[Any] = [fused.adapter for fused in self.fused if fused.adapter]
        self.sums.update(pair for adapter in adapters for pair in adapter.release())
        while self.joined_sums:
            places, joined = self.joined_sums.popitem()
            weights, copies = zip(*(self.small[place] for place in places), strict=True)
            for weight, part in zip(weights, _unflatten_dense_tensors(joined, copies), strict=True):
                self.sums[weight] = self.sums[weight].add_(part) if weight in self.sums else part
        while self.sums:
            weight, total = self.sums.popitem()
            total = as_shard_of(weight, total)
            weight.grad = total if weight.grad is None else weight.grad.add_(total)

    def _show(self, *_: Any) -> None:
        if self.is_shown:
            return
        self.is_shown = True
        if self.casts:
            for storage, size in self.storages:
                if not storage.nbytes():
                    storage.resize_(size)
            targets, sources = zip(*self.casts, strict=True)
            torch._foreach_copy_(targets, sources)
        for parameters, name, weight in self.places:
            parameters[name] = self.copies[weight]

    def _free(self) -> None:
        for storage, _ in self.storages:
            storage.resize_(0)

    def _watch_backward(self, _: nn.Module, __: Any, output: Tensor) -> None:
        if output.requires_grad and self.small:
            output.register_hook(lambda _: Variable._execution_engine.queue_callback(self._add_small_gradients))

    def _add_small_gradients(self) -> None:
        gradients = {place: grad for place, (_, copy) in enumerate(self.small) if (grad := copy.grad) is not None}
        if not gradients:
            return
        joined, places = _flatten_dense_tensors(list(gradients.values())), tuple(gradients)
        total = self.joined_sums.get(places)
        self.joined_sums[places] = joined.float() if total is None else total.add_(joined)
        for _, copy in self.small:
            copy.grad = None

    def _add_gradient(self, weight: nn.Parameter, copy: Any) -> None:
        if copy.grad is None:  # its module has summed it
            return
        if (total := self.sums.get(weight)) is None:
            self.sums[weight] = copy.grad.float()
        else:
            total.add_(copy.grad)
        copy.grad = None


def _adjoin(layers: Sequence[Any], dtype: torch.dtype) -> dict[Tensor, Tensor]:
    """Each weight's rows of one matrix. A weight that needs no cast moves there."""
    weights = [layer.weight for layer in layers]
    widths, first = list(map(len, weights)), weights[0].data
    stays = len(weights) == 1 and first.dtype == dtype
    whole = first if stays else first.new_empty(sum(widths), first.shape[1], dtype=dtype)
    places = dict(zip(weights, whole.split(widths), strict=True))
    for weight, rows in places.items():
        if weight.dtype == dtype:
            weight.data = rows
    vars(layers[0])["fused"] = FusedLayers(layers, whole)
    return places
