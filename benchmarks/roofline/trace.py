"""Counts each operation on the meta device, which stands for the accelerator. The CPU stays the host."""

import math
import sys
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # what each collective returns on the meta device
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.roofline.sources import Sources
from benchmarks.roofline.timeline import Span, Timeline

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_", "resize_"}
_FILLS = {"zeros", "ones", "full", "arange", "scalar_tensor", "zeros_like", "ones_like", "new_zeros", "new_ones"}
_OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_"}
_GATHERS = {"embedding", "index_select", "index", "gather"}
_SCATTERS = {"scatter_", "scatter_add_", "index_put_", "index_add_", "index_copy_"}
_SIZED_BY_VALUES = {"nonzero", "masked_select", "unique_consecutive", "bincount"}
_PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1}  # where the factors start


def size_of(tensor: Tensor) -> int:
    """A broadcast axis is read once."""
    sides = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.itemsize * math.prod(side for side, step in sides if step or not side)


def on_device(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_meta]


def storages(tensors: Iterable[Tensor]) -> list[Any]:
    return [tensor.untyped_storage() for tensor in tensors]


def spans(tensors: Iterable[Tensor]) -> list[Span]:
    firsts = [(tensor, tensor.storage_offset() * tensor.itemsize) for tensor in tensors]
    return [(tensor.untyped_storage(), first, first + max(size_of(tensor), 1)) for tensor, first in firsts]


class Trace(TorchDispatchMode):
    """Integers that come from the host are computed beside it, since later shapes depend on them."""

    def __init__(self, timeline: Timeline) -> None:
        super().__init__()
        self.timeline, self.sources, self.known = timeline, Sources(), WeakKeyDictionary[Any, Any]()

    def kernel(self, inputs: Any, moved: float, flops: float = 0, speed: float = 1) -> None:
        self.timeline.launch(self.sources.find(), spans(on_device(inputs)), moved, flops, speed)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return function(*args, **kwargs)  # DTensor works out a result's shape
        if any(kind is not Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # a DTensor comes back as its local part
        inputs, target = on_device((args, kwargs)), kwargs.get("device")
        if function.namespace == "c10d":
            return self._collective(function, name, args, kwargs)
        if inputs and (name == "_local_scalar_dense" or (target and target.type == "cpu" and name == "_to_copy")):
            self.timeline.read_back(self.sources.find(), spans(inputs))
            return function(self._values(args[0], guess=True), *args[1:], **kwargs)
        if name == "_to_copy" and not inputs and target and target.type == "meta" and not kwargs.get("non_blocking"):
            self.timeline.read_back(self.sources.find(), [])  # a plain copy to the device waits for it too
        if function.is_view or not (inputs or (target and target.type == "meta")):
            return function(*args, **kwargs)
        result = self._run(function, name, args, kwargs, inputs)
        if name not in _FREE and not function._schema.name.startswith("prim"):
            self._count(function, name, args, kwargs, inputs, on_device(result))
        return result

    def _values(self, tensor: Tensor, guess: bool = False) -> Tensor:
        if not tensor.is_meta:
            return tensor
        if guess and tensor.untyped_storage() not in self.known:
            return torch.ones(tensor.shape, dtype=tensor.dtype)
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(self.known[tensor.untyped_storage()], *place)

    def _remember(self, values: Tensor) -> Tensor:
        tensor = torch.empty_like(values, device="meta")
        self.known[tensor.untyped_storage()] = torch.empty_like(tensor, device="cpu").copy_(values).untyped_storage()
        return tensor

    def _run(self, function: Any, name: str, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        is_masked = name in ("index", "index_put_") and any(t.dtype == torch.bool for t in on_device(args[1]))
        if is_masked or name in _SIZED_BY_VALUES or (str(function) == "aten.repeat_interleave.Tensor" and not kwargs):
            self.timeline.read_back(self.sources.find(), spans(inputs))
        is_known = all(storage in self.known for storage in storages(inputs))
        if is_masked and not is_known:
            places = [place if place is None else self._values(place, guess=True) for place in args[1]]
            places = [own for one in places for own in (one.nonzero().unbind(1) if one is not None else [None])]
            return function(args[0], [one if one is None else one.to("meta") for one in places], *args[2:], **kwargs)
        if name == "_scaled_mm" and "out" in kwargs:  # which has no kernel for the meta device
            return kwargs["out"]
        if name == "histc":  # which a CPU lacks for integers
            return self._remember(function(self._values(args[0]).float(), *args[1:], **kwargs).to(args[0].dtype))
        if name == "topk":  # each expert gets as many tokens
            scores, chosen = function(*args, **kwargs)
            return scores, self._remember(torch.arange(chosen.numel()).view(chosen.shape) % args[0].shape[-1])
        if not is_known or (not inputs and not _is_worth_knowing(function(*args, **kwargs))):
            for storage in storages(inputs[:1] if function._schema.is_mutable else ()):
                self.known.pop(storage, None)
            return function(*args, **kwargs)
        args_here, kwargs_here = tree_map_only(Tensor, self._values, (args, kwargs))
        result = function(*args_here, **kwargs_here | ({"device": "cpu"} if "device" in kwargs else {}))
        if function._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map_only(Tensor, self._remember, result)

    def _count(self, function: Any, name: str, args: Any, kwargs: Any, inputs: Any, outputs: Any) -> None:
        written = [
            tensor
            for place, argument in enumerate(function._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
            for tensor in on_device(args[place] if place < len(args) else kwargs.get(argument.name))
        ]
        is_overwritten = name in _OVERWRITES or not name.endswith("_") or kwargs.get("beta") == 0
        read = [one for one in inputs if not (is_overwritten and any(one is other for other in written))]
        if name == "_fused_adamw_":
            written = on_device([args[0], args[2], args[3]])  # the gradients only with a scale
        moved = sum(map(size_of, [*(() if name in _FILLS else read), *(written or outputs)]))
        if name in _GATHERS:
            moved = 2 * size_of(outputs[0])
        elif name in _SCATTERS:
            moved = 3 * sum(map(size_of, inputs[1:]))
        flops, speed = _attention_flops(name, args, kwargs), 1
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] : _PRODUCTS[name] + 2]
            flops, speed = 2 * left.numel() * right.shape[-1], 2 / left.itemsize
        if name != "chunk_cat" and _is_on_reducing_stream():
            self.timeline.expect(spans(written or outputs), *self.timeline.arrival(spans(inputs)))
            inputs = []
        if name == "chunk_cat":  # FSDP2 has one buffer to reduce from
            self.timeline.wait_until(self.timeline.reduced, "FSDP2")
        if name == "all_gather_copy_in":
            moved = 2 * sum(map(size_of, args[0]))
        self.kernel(inputs, moved, flops, speed)
        if name == "split_with_sizes_copy":
            self.timeline.gathered = self.timeline.device

    def _collective(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        timeline, tensors, source = self.timeline, on_device(args), self.sources.find()
        group = dist.ProcessGroup.unbox(next(one for one in args if isinstance(one, torch.ScriptObject)))
        ranks = dist.get_process_group_ranks(group)
        if tensors and len(ranks) > 1:
            place, size = (len(ranks), ranks[1] - ranks[0]), max(map(size_of, tensors))
            if name in ("send", "recv_"):
                seconds = timeline.machine.all_to_all(2 * size, 2, place[1])
            elif name == "broadcast_":
                seconds = timeline.machine.ring(size, *place) / (1 - 1 / len(ranks))
            elif "alltoall" in name:
                seconds = timeline.machine.all_to_all(size, *place)
            else:
                seconds = timeline.machine.ring(size, *place) * (1 + ("allreduce" in name))
            is_gather, link = source == "FSDP2" and "gather" in name, (group, source == "pipeline" and name)
            receives = spans(tensors[:1] * (name != "send"))
            end = timeline.communicate(source, link, seconds, receives, timeline.gathered if is_gather else None)
            given = dict(zip((argument.name for argument in function._schema.arguments), args, strict=False))
            if source == "FSDP2":
                timeline.reduced = timeline.reduced if is_gather else end
            elif not (given | kwargs).get("async_op", True):
                timeline.wait_until(end, source)
        if name == "recv_":
            self.known.pop(storages(tensors)[0], None)
        if "alltoall" in name and storages(tensors)[1] in self.known and tensors[0].shape == tensors[1].shape:
            self.known[storages(tensors)[0]] = self._values(tensors[1]).clone().untyped_storage()
        return function(*args, **kwargs)


def _is_worth_knowing(result: Any) -> bool:
    return isinstance(result, Tensor) and result.dtype in (torch.int64, torch.int32, torch.bool)


def _is_on_reducing_stream() -> bool:
    frame: Any = sys._getframe(1)
    for _ in range(12):
        if frame is None or frame.f_code.co_name == "foreach_reduce":
            return frame is not None
        frame = frame.f_back
    return False


def attention_flops(tokens: int, keys: int, width: int, is_causal: bool, backward: bool) -> float:
    """Two products forward and five backward, of which a causal kernel does half."""
    return 2 * (5 if backward else 2) * tokens * keys * width / (1 + is_causal)


def _attention_flops(name: str, args: Any, kwargs: Any) -> float:
    if name == "_flash_attention_forward":
        return attention_flops(len(args[0]), args[6], args[0][0].numel(), args[8], backward=False)
    if name == "_flash_attention_backward":
        return attention_flops(len(args[1]), args[9], args[1][0].numel(), args[11], backward=True)
    return 0
