"""A Hugging Face checkpoint's safetensors files: which tensor lies where, and whether they suit the model."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from conf.errors import UserError

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, box: tuple[slice, ...]) -> Tensor:
        # Opened for each read: the pages of a mapped file count as this process's memory until it is closed.
        with safe_open(self.file, "pt") as file:
            return file.get_slice(self.name)[box]


@dataclass(frozen=True)
class StoredWeights:
    by_parameter: dict[str, list[StoredTensor]]  # a tied weight may be stored under both of its names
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
        found = [tensors[name] for name in spellings if name in tensors]
        if not found:
            raise UserError(f"model.path: the checkpoint has no tensor {aliases[0]}. Check model.config and the files.")
        if found[0].shape != parameter.shape or found[0].dtype not in _FLOAT_TYPES:
            raise UserError(
                f"model.path: {found[0].name} is {found[0].dtype} {list(found[0].shape)} in the checkpoint, but the "
                f"model needs floats of {list(parameter.shape)}. Check model.config, or set model.pretrained=false."
            )
        by_parameter[aliases[0]] = found
    used = {stored.name for found in by_parameter.values() for stored in found}
    return StoredWeights(by_parameter, [name for name in tensors if name not in used and "inv_freq" not in name])


def tied_copies_differ(weights: StoredWeights) -> bool:
    """Whether a weight that the config ties is stored twice with different values. `from_pretrained` then unties it."""
    rows = 4096
    return any(
        not torch.equal(first.read((slice(start, start + rows),)), other.read((slice(start, start + rows),)))
        for first, *others in weights.by_parameter.values()
        for other in others
        for start in range(0, first.shape[0], rows)
    )
