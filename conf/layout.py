"""How a job's ranks are arranged, and where one process stands among them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Layout:
    """World = pp x dp x cp x tp, with tp innermost. Expert parallelism is carved out of dp x cp."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    data_parallel: Literal["fsdp2", "ddp"] = "fsdp2"
    nodes: int = 1

    @property
    def node_size(self) -> int:
        return self.world_size // self.nodes

    @property
    def world_size(self) -> int:
        return self.pp * self.dp * self.cp * self.tp

    @property
    def dp_shard(self) -> int:
        """Over how many data-parallel ranks one copy of the weights is spread."""
        return self.dp if self.data_parallel == "fsdp2" else 1


@dataclass(frozen=True)
class Rank:
    """What a launcher tells each process that it starts."""

    index: int
    local_index: int
    world_size: int
    local_size: int
    rendezvous: Any  # a URL, or a torch.distributed store
    stop_requested: Callable[[], bool]  # by a signal to this process
