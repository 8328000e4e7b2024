"""Writes a model as a Hugging Face folder, one tensor at a time."""

import json
import math
import shutil
import struct
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from models.checkpoint_files import StoredWeights, expert_places, stock_shape
from models.processing import copy_processing_files, write_json
from models.saved_runs import Weight, unfinished
from models.source import Source

MAX_FILE_BYTES = 5 * 10**9
_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16"}


@dataclass(frozen=True)
class _Piece:
    """One tensor of the export: a parameter, or one expert's part of it."""

    parameter: str
    place: tuple[int, ...]
    shape: tuple[int, ...]

    def bytes(self, dtype: torch.dtype) -> int:
        return math.prod(self.shape) * dtype.itemsize


@dataclass(frozen=True)
class Writers:
    """This process's place among those that export together. The default is one alone."""

    exchange: Callable[[Any], list[Any]] = lambda value: [value]
    stage: int = 0
    writes: bool = True  # one rank of each stage does; the others only help to gather


def describe_weights(model: Any, stored: StoredWeights | None) -> dict[str, Weight]:
    """A whole model's parameters, under the names that they were stored with, or else are published with."""
    weights = {}
    for name, parameter in model.named_parameters():
        places = expert_places(name, parameter) or {name: ()}
        if stored is not None:
            places = {tensor.name: tensor.place for tensor in stored.by_parameter[name]}
        weights[name] = Weight(shape=tuple(parameter.shape), places=places)
    return weights


def write_model_files(source: Source, architecture: str, folder: Path) -> None:
    """All of an export but its weights."""
    folder.mkdir()
    write_json(folder / "config.json", {"architectures": [architecture]} | source.config)
    if source.folder:
        # Nothing more: a template of the model's own could outrank the one that was trained on.
        copy_processing_files(source.folder, folder, ("generation_config.json",))
    assert source.tokenizer_folder is not None
    copy_processing_files(source.tokenizer_folder, folder)


def export_model(
    weights: Mapping[str, Weight],
    read: Callable[[str, Tensor], Tensor],
    model_files: Path,
    folder: Path,
    like: Tensor,
    writers: Writers,
) -> None:
    """`read(name, buffer)` gives one of this stage's `weights` whole. `like` has the dtype and the buffer's device.

    `folder` appears only when whole, and only then replaces an earlier export.
    """
    partial, dtype, leads = unfinished(folder), like.dtype, writers.writes and writers.stage == 0
    if leads:
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(model_files, partial)
    files = _split_into_files(weights, dtype)
    sizes = [{name: piece.bytes(dtype) for name, piece in file.items()} for file in files]
    by_stage = [listing for listing in writers.exchange(sizes if writers.writes else None) if listing is not None]
    all_sizes = [file for listing in by_stage for file in listing]
    names = [f"model-{number:05d}-of-{len(all_sizes):05d}.safetensors" for number in range(1, len(all_sizes) + 1)]
    if len(names) == 1:
        names = ["model.safetensors"]

    # One buffer for all: the host's allocator does not always reuse freed ones, and would grow by the whole model.
    buffer = like.new_empty(max(math.prod(weight.shape) for weight in weights.values()))
    for name, pieces in zip(names[sum(map(len, by_stage[: writers.stage])) :], files, strict=False):
        with (partial / name).open("wb") if writers.writes else nullcontext() as file:
            _write_safetensors(file, pieces, read, buffer)
    writers.exchange("written")

    if leads:
        if len(names) > 1:
            weight_map = {tensor: name for name, file in zip(names, all_sizes, strict=True) for tensor in file}
            total = sum(sum(file.values()) for file in all_sizes)
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            write_json(partial / "model.safetensors.index.json", index)
        write_json(partial / "config.json", _with_dtype(json.loads((partial / "config.json").read_bytes()), dtype))
        earlier = folder.with_name(f".{folder.name}.earlier")
        shutil.rmtree(earlier, ignore_errors=True)
        if folder.exists():
            folder.rename(earlier)
        partial.rename(folder)
        shutil.rmtree(earlier, ignore_errors=True)
    writers.exchange("renamed")


def _split_into_files(weights: Mapping[str, Weight], dtype: torch.dtype) -> list[dict[str, _Piece]]:
    files: list[dict[str, _Piece]] = []
    room = 0
    for parameter, weight in weights.items():
        for name, place in weight.places.items():
            piece = _Piece(parameter, place, stock_shape(name, weight.shape)[len(place) :])
            if piece.bytes(dtype) > room:
                files.append({})
                room = MAX_FILE_BYTES
            files[-1][name] = piece
            room -= piece.bytes(dtype)
    return files


def _write_safetensors(
    file: BinaryIO | None, pieces: dict[str, _Piece], read: Callable[[str, Tensor], Tensor], buffer: Tensor
) -> None:
    """The safetensors library wants a whole file's tensors in memory at once, so this writes the format itself."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset, dtype = 0, buffer.dtype
    for name, piece in pieces.items():
        end = offset + piece.bytes(dtype)
        header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": piece.shape, "data_offsets": [offset, end]}
        offset = end
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    if file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
    gathered = None
    for piece in pieces.values():
        if piece.parameter != gathered:
            gathered, whole = piece.parameter, read(piece.parameter, buffer)
        if file:
            file.write(whole[piece.place].cpu().flatten().view(torch.uint8).numpy().data)


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """The source's own keys, so that older readers still understand them, with the dtype that was written."""
    name = str(dtype).removeprefix("torch.")

    def update(section: dict[str, Any]) -> dict[str, Any]:
        return {
            key: update(value)
            if isinstance(value, dict)
            else name
            if key in ("dtype", "torch_dtype") and value
            else value
            for key, value in section.items()
        }

    return update(config) | ({} if config.get("torch_dtype") else {"dtype": name})
