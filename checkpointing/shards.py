"""Writes and reads ranks' shards in PyTorch's distributed checkpoint format (DCP), under any layout.

Shards are described by `local_box`, as in loading and exporting, and not by DTensor's own arithmetic. So one rule
places uneven FSDP2-and-TP shards on every torch version, and a copy on the host needs no mesh.
"""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import EnumType
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from conf.errors import UserError
from ops.linear import local
from parallel.shards import local_box

_DESCRIPTIONS = {
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        "Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    ),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}  # fmt: skip


@dataclass(frozen=True)
class Shard:
    values: Tensor
    start: torch.Size
    whole: torch.Size

    @classmethod
    def of(cls, tensor: Tensor, copy: bool = False) -> "Shard":
        """With `copy`, on the host and safe from later updates."""
        values = local(tensor.detach())
        start = torch.Size(edge.start for edge in local_box(tensor))
        return cls(values.to("cpu", copy=True) if copy else values, start, tensor.shape)

    @property
    def chunk(self) -> metadata.ChunkStorageMetadata:
        return metadata.ChunkStorageMetadata(self.start, self.values.shape)


def write_shards(shards: Mapping[str, Shard], folder: Path, group: dist.ProcessGroup) -> None:
    """All of the group's ranks call this. A shard that several hold is written once."""
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    try:
        dcp.save({}, storage_writer=writer, planner=_Saver(shards), process_group=group)
    except dcp.CheckpointException as error:
        cause: BaseException = next(iter(error.failures.values()))[0]
        raise OSError(str(cause).strip().splitlines()[0]) from None


class ShardFiles(dcp.FileSystemReader):
    """Each rank reads by itself."""

    @cached_property
    def _metadata(self) -> metadata.Metadata:
        path = Path(self.path) / ".metadata"
        try:
            with path.open("rb") as file:
                stored = _Descriptions(file).load()
            if any(Path(place.relative_path).name != place.relative_path for place in stored.storage_data.values()):
                raise pickle.UnpicklingError("it names a file outside its folder")
        except Exception as error:  # a pickle may raise any kind
            raise UserError(f"{path} is refused: {error}. Take another checkpoint.") from None
        return stored

    def read_metadata(self, *_: Any, **__: Any) -> metadata.Metadata:
        return self._metadata

    @cached_property
    def tensors(self) -> dict[str, Any]:
        """Each one's `size` and `properties.dtype`."""
        return dict(self._metadata.state_dict_metadata)

    @torch.no_grad()
    def read_into(self, tensors: Mapping[str, Tensor]) -> None:
        with _without_notice():
            shards = {name: Shard.of(tensor) for name, tensor in tensors.items()}
            dcp.load({}, storage_reader=self, planner=_Loader(shards), no_dist=True)


class _Descriptions(pickle.Unpickler):
    """DCP describes its files in a pickle, which could name any function."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # how Debian 12's Python, 3.11.2, writes an enum's member
            return _enum_member
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _DESCRIPTIONS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, and a checkpoint may hold no code")
        return PurePosixPath if module.startswith("pathlib") else super().find_class(module, name)


def _enum_member(kind: object, name: str) -> Any:
    if not isinstance(kind, EnumType) or name not in kind.__members__:
        raise pickle.UnpicklingError("it names builtins.getattr, and a checkpoint may hold no code")
    return kind[name]


@contextmanager
def _without_notice() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        yield


class _Saver(dcp.DefaultSavePlanner):
    def __init__(self, shards: Mapping[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self.shards = shards

    def create_local_plan(self) -> planner.SavePlan:
        self.plan = planner.SavePlan(
            [
                planner.WriteItem(
                    metadata.MetadataIndex(name, shard.start),
                    planner.WriteItemType.SHARD,
                    tensor_data=planner.TensorWriteData(
                        shard.chunk, metadata.TensorProperties(shard.values.dtype), shard.whole
                    ),
                )
                for name, shard in self.shards.items()
                if shard.values.numel()
            ]
        )
        return self.plan

    def resolve_data(self, write_item: planner.WriteItem) -> Tensor:
        return self.shards[write_item.index.fqn].values


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, shards: Mapping[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self.shards = shards

    def create_local_plan(self) -> planner.LoadPlan:
        stored: Any = self.metadata and self.metadata.state_dict_metadata
        return planner.LoadPlan(
            [
                item
                for name, shard in self.shards.items()
                if shard.values.numel()
                for item in create_read_items_for_chunk_list(name, stored[name], [shard.chunk])
            ]
        )

    def lookup_tensor(self, index: metadata.MetadataIndex) -> Tensor:
        return self.shards[index.fqn].values
