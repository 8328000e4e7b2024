"""The device mesh, and this rank's place in it."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from conf.layout import Layout

_AXES = ("pp", "dp_replicate", "dp_shard", "cp", "tp")


class Mesh:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.device = device
        shape = (layout.pp, layout.dp // layout.dp_shard, layout.dp_shard, layout.cp, layout.tp)
        self.devices = init_device_mesh(device.type, shape, mesh_dim_names=_AXES)
        self.pp_rank, replica, shard, _, self.tp_rank = (self.devices.get_local_rank(axis) for axis in _AXES)
        self.dp_rank = replica * layout.dp_shard + shard
        self.is_first_stage = self.pp_rank == 0
        self.is_last_stage = self.pp_rank == layout.pp - 1
        self.tp_group = self.devices.get_group("tp") if layout.tp > 1 else None
        # Small host-side exchanges must not wait in line behind the device's kernels.
        self._host_group = dist.new_group(backend="gloo")
        self.end_stages_group: dist.ProcessGroup | None = None
        if layout.pp > 1:
            pairs = self.devices.mesh[[0, -1]].flatten(1).T.tolist()
            self.end_stages_group, _ = dist.new_subgroups_by_enumeration(pairs)

    @property
    def dp(self) -> DeviceMesh:
        return self.devices["dp_shard"] if self.layout.dp == self.layout.dp_shard else self.devices[_AXES[1:3]]

    @property
    def stage_groups(self) -> list[dist.ProcessGroup]:
        """A reduction over each of these in turn spans the ranks of this rank's stage."""
        return [self.devices.get_group(axis) for axis in _AXES[1:] if self.devices[axis].size() > 1]

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order, by way of the CPU."""
        if self.layout.world_size == 1:
            return [value]
        values = [None] * self.layout.world_size
        dist.all_gather_object(values, value, group=self._host_group)
        return values
