"""Writes a sharded model as a Hugging Face folder, one tensor at a time."""

import json
import math
import shutil
import struct
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from models.checkpoint_files import StoredWeights, expert_places, stock_shape
from models.source import Source
from models.stage import Stage
from parallel.shards import gather

MAX_FILE_BYTES = 5 * 10**9
_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16"}
_PROCESSING_FILES = (
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "*processor_config.json",
    "generation_config.json",
)


@dataclass(frozen=True)
class _Piece:
    """One tensor of the export: a parameter, or one expert's part of it."""

    parameter: Tensor
    place: tuple[int, ...]
    shape: tuple[int, ...]

    def bytes(self, dtype: torch.dtype) -> int:
        return math.prod(self.shape) * dtype.itemsize


def export_model(stage: Stage, source: Source, weights: StoredWeights | None, folder: Path) -> None:
    """All ranks call this. `folder` appears only when whole, with the names that `weights` were stored under."""
    mesh = stage.mesh
    writes = mesh.dp_rank == 0 and mesh.tp_rank == 0
    partial = folder.with_name(f"{folder.name}.partial")
    partial.mkdir(exist_ok=True)
    files = _split_into_files(_by_stored_name(stage, weights), stage.dtype)
    sizes = [{name: piece.bytes(stage.dtype) for name, piece in file.items()} for file in files]
    by_stage = [listing for listing in mesh.exchange(sizes if writes else None) if listing is not None]
    all_sizes = [file for listing in by_stage for file in listing]
    names = [f"model-{number:05d}-of-{len(all_sizes):05d}.safetensors" for number in range(1, len(all_sizes) + 1)]
    if len(names) == 1:
        names = ["model.safetensors"]

    # One buffer for all: the host's allocator does not always reuse freed ones, and would grow by the whole model.
    buffer = torch.empty(max(p.numel() for p in stage.parameters()), dtype=stage.dtype, device=mesh.device)
    for name, tensors in zip(names[sum(map(len, by_stage[: mesh.pp_rank])) :], files, strict=False):
        with (partial / name).open("wb") if writes else nullcontext() as file:
            _write_safetensors(file, tensors, buffer)
    mesh.exchange("written")

    if writes and mesh.is_first_stage:
        if len(names) > 1:
            weight_map = {tensor: name for name, file in zip(names, all_sizes, strict=True) for tensor in file}
            index = {
                "metadata": {"total_size": sum(sum(file.values()) for file in all_sizes)},
                "weight_map": weight_map,
            }
            _write_json(partial / "model.safetensors.index.json", index)
        config = {"architectures": [type(stage.model).__name__]} | _with_dtype(source.config, stage.dtype)
        _write_json(partial / "config.json", config)
        if source.folder:
            # Nothing more: a template of the model's own could outrank the one that was trained on.
            copy_processing_files(source.folder, partial, ("generation_config.json",))
        assert source.tokenizer_folder is not None
        copy_processing_files(source.tokenizer_folder, partial)
        partial.rename(folder)
    mesh.exchange("renamed")


def copy_processing_files(source: Path, destination: Path, patterns: tuple[str, ...] = _PROCESSING_FILES) -> None:
    for path in (path for pattern in patterns for path in source.glob(pattern) if path.is_file()):
        shutil.copyfile(path, destination / path.name)


def _by_stored_name(stage: Stage, weights: StoredWeights | None) -> dict[str, _Piece]:
    pieces = {}
    for name, parameter in stage.own_parameters().items():
        places = expert_places(name, parameter) or {name: ()}
        if weights is not None:
            places = {stored.name: stored.place for stored in weights.by_parameter[name]}
        for stored_name, place in places.items():
            pieces[stored_name] = _Piece(parameter, place, stock_shape(stored_name, parameter)[len(place) :])
    return pieces


def _split_into_files(pieces: dict[str, _Piece], dtype: torch.dtype) -> list[dict[str, _Piece]]:
    files: list[dict[str, _Piece]] = []
    room = 0
    for name, piece in pieces.items():
        if piece.bytes(dtype) > room:
            files.append({})
            room = MAX_FILE_BYTES
        files[-1][name] = piece
        room -= piece.bytes(dtype)
    return files


def _write_safetensors(file: BinaryIO | None, pieces: dict[str, _Piece], buffer: Tensor) -> None:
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
        if piece.parameter is not gathered:
            gathered, whole = piece.parameter, gather(piece.parameter, buffer)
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


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
