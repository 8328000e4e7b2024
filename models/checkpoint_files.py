"""A Hugging Face checkpoint's safetensors files: which tensor lies where, and whether they suit the model."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from conf.errors import UserError

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_EXPERT_PARTS: dict[str, dict[str, tuple[int, ...]]] = {
    "gate_up_proj": {"gate_proj": (0,), "up_proj": (1,)},
    "down_proj": {"down_proj": ()},
}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    place: tuple[int, ...] = ()  # the index of this tensor in its parameter, which may hold all of a layer's experts

    def read(self, box: tuple[slice, ...]) -> Tensor:
        if len(box) > len(self.shape):
            # Gate and up are stored one after the other, and have an axis of their own in the model.
            experts, _, units, inputs = box
            halves = (slice(start + units.start, start + units.stop) for start in (0, self.shape[1] // 2))
            return torch.stack([self.read((experts, half, inputs)) for half in halves], 1)
        # Opened for each read: the pages of a mapped file count as this process's memory until it is closed.
        with safe_open(self.file, "pt") as file:
            return file.get_slice(self.name)[box]

    def read_into(self, shard: Tensor, box: tuple[slice, ...]) -> None:
        """Fill what this tensor has of `shard`, which is the `box` of its parameter."""
        edges = list(zip(self.place, box, strict=False))
        if shard.numel() and all(edge.start <= index < edge.stop for index, edge in edges):
            shard[tuple(index - edge.start for index, edge in edges)].copy_(self.read(box[len(edges) :]))


@dataclass(frozen=True)
class StoredWeights:
    by_parameter: dict[str, list[StoredTensor]]  # a tied weight may be stored under both names, and experts one by one
    unused: list[str]


def has_weights(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors"))


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    index, single = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if not index.exists() and not single.exists():
        raise UserError(
            f"model.path: {folder} has no model.safetensors. Download the weights, convert .bin files with "
            "transformers' save_pretrained, or set model.pretrained=false to start from random weights."
        )
    tensors = {}
    path = index
    try:
        names = [single.name] if single.exists() else sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        for path in (folder / name for name in names):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a mapping)
                    stored = file.get_slice(name)
                    tensors[name] = StoredTensor(path, name, tuple(stored.get_shape()), stored.get_dtype())
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise UserError(f"model.path: {path} is missing or damaged ({error}). Download it again.") from None
    return tensors


def match_weights(model: Any, tensors: dict[str, StoredTensor]) -> StoredWeights:
    """Find each of a whole model's parameters among the stored tensors."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    by_parameter = {}
    for parameter, aliases in names.items():
        # A checkpoint of the bare decoder lacks the prefix.
        spellings = dict.fromkeys([*aliases, aliases[0].removeprefix(f"{model.base_model_prefix}.")])
        places: dict[str, tuple[int, ...]]
        places = {name: () for name in spellings if name in tensors} or expert_places(aliases[0], parameter)
        by_parameter[aliases[0]] = [
            _fitted(tensors, name, place, parameter) for name, place in (places or {aliases[0]: ()}).items()
        ]
    used = {stored.name for found in by_parameter.values() for stored in found}
    return StoredWeights(by_parameter, [name for name in tensors if name not in used and "inv_freq" not in name])


def expert_places(name: str, parameter: Tensor) -> dict[str, tuple[int, ...]]:
    """The names under which a parameter's experts are published one by one, and their places in it."""
    module, _, kind = name.rpartition(".")
    parts = _EXPERT_PARTS.get(kind, {}) if module.endswith(".experts") else {}
    return {
        f"{module}.{expert}.{part}.weight": (expert, *place)
        for part, place in parts.items()
        for expert in range(len(parameter))
    }


def stock_shape(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    is_split = name.endswith(".experts.gate_up_proj") and len(shape) == 4
    return (shape[0], 2 * shape[2], shape[3]) if is_split else tuple(shape)


def _fitted(tensors: dict[str, StoredTensor], name: str, place: tuple[int, ...], parameter: Tensor) -> StoredTensor:
    if name not in tensors:
        raise UserError(f"model.path: the checkpoint has no tensor {name}. Check model.config and the files.")
    stored, shape = tensors[name], stock_shape(name, parameter.shape)[len(place) :]
    if stored.shape != shape or stored.dtype not in _FLOAT_TYPES:
        raise UserError(
            f"model.path: {name} is {stored.dtype} {list(stored.shape)} in the checkpoint, but the "
            f"model needs floats of {list(shape)}. Check model.config, or set model.pretrained=false."
        )
    return replace(stored, place=place)


def tied_copies_differ(weights: StoredWeights) -> bool:
    """Whether a weight that the config ties is stored twice with different values. `from_pretrained` then unties it."""
    rows = 4096
    return any(
        not torch.equal(first.read((slice(start, start + rows),)), other.read((slice(start, start + rows),)))
        for first, *others in weights.by_parameter.values()
        for other in others
        if not other.place
        for start in range(0, first.shape[0], rows)
    )
