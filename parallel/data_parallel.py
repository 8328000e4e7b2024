"""Data parallelism and mixed precision, both through FSDP2.

DDP is FSDP2 on a mesh that only replicates, so both modes share one path for bf16, TP and PP.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import Shard

from parallel.mesh import Mesh
from parallel.shards import local


def shard_data_parallel(
    root: nn.Module, units: Iterable[nn.Module], experts: Collection[nn.Module], mesh: Mesh, dtype: torch.dtype
) -> None:
    """Make each of `units` (inner ones first), and then the rest of `root`, one collective's worth of weights.

    `experts` are those that EP has spread.
    """
    if mesh.layout.data_ranks == 1 and dtype == torch.float32:
        return
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for unit in (*experts, *units, root):
        devices = mesh.expert_devices if unit in experts else mesh.devices
        sharded = fully_shard(
            unit,
            mesh=devices["dp_replicate", "dp_shard"] if devices["dp_replicate"].size() > 1 else devices["dp_shard"],
            mp_policy=policy,
            reshard_after_forward=mesh.layout.reshard_after_forward and unit is not root,  # whose are needed at once
            shard_placement_fn=partial(_choose_axis, devices["dp_shard"].size()),
        )
        # The loss is already divided by the step's global count. A plain sum also suits gloo and HCCL.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def _choose_axis(ranks: int, parameter: nn.Parameter) -> Shard:
    """The first axis of experts or of a fused weight is short. FSDP2 would pad it to the number of ranks."""
    own = local(parameter.detach()).shape
    uncut = [axis for axis in range(parameter.ndim - 1, 0, -1) if own[axis] == parameter.shape[axis]]
    is_short = parameter.ndim > 2 and own[0] % ranks
    return Shard(next((axis for axis in uncut if own[axis] % ranks == 0), 0) if is_short else 0)


def gather_once(idle: nn.Module) -> None:
    """FSDP2's mixed-precision accumulation fails on a unit that has never been gathered, as an idle tower has not."""
    for module in idle.modules():
        if isinstance(module, FSDPModule):
            module.unshard()
            module.reshard()


def prepare_backward(root: nn.Module, mesh: Mesh, is_last: bool) -> None:
    """Without PP, shards are reduced every micro-batch, so that no whole gradient is kept, and replicas once a step."""
    if not isinstance(root, FSDPModule):
        return
    layout = mesh.layout
    root.set_reshard_after_backward(is_last or layout.reshard_after_forward)
    if layout.dp_shard == 1 < layout.data_ranks:
        root.set_requires_gradient_sync(is_last)
    else:
        root.set_requires_all_reduce(is_last)


@contextmanager
def reducing_once(root: nn.Module, mesh: Mesh) -> Iterator[None]:
    """Around a pipeline's step, unless it reshards: weights stay gathered and gradients whole until the end."""
    if not isinstance(root, FSDPModule) or mesh.layout.reshard_after_forward or not torch.is_grad_enabled():
        yield
        return
    root.set_is_last_backward(False)
    root.set_reshard_after_backward(False)
    root.set_requires_gradient_sync(False)
    yield
    # FSDP2 has no public way to reduce without a backward pass, and torch's pipeline has.
    holder: Any = SimpleNamespace(submod=root)
    PipelineStage.perform_reduce_grad(holder, 1)


def release_gathered_weights(root: nn.Module) -> None:
    """A forward pass with no backward pass leaves copies behind, which an update would make stale."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def staying_gathered(root: nn.Module, mesh: Mesh) -> Iterator[None]:
    """For many passes with no update between them."""
    units = [module for module in root.modules() if isinstance(module, FSDPModule) and module is not root]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
    yield
    for unit in units:
        unit.set_reshard_after_forward(mesh.layout.reshard_after_forward, recurse=False)
