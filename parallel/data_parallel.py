"""Data parallelism and mixed precision, both through FSDP2.

DDP is FSDP2 on a mesh that only replicates, so both modes share one path for bf16, TP and PP.
"""

from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from parallel.mesh import Mesh


def shard_data_parallel(root: nn.Module, units: Iterable[nn.Module], mesh: Mesh, dtype: torch.dtype) -> None:
    """Make each of `units` (inner ones first), and then the rest of `root`, one collective's worth of weights."""
    if mesh.layout.dp == 1 and dtype == torch.float32:
        return
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for unit in (*units, root):
        # A pipeline would gather the weights again for every micro-batch, and the root's are needed at once.
        reshard = mesh.layout.pp == 1 and unit is not root
        sharded = fully_shard(unit, mesh=mesh.dp, mp_policy=policy, reshard_after_forward=reshard)
        # The loss is already divided by the step's global count. A plain sum also suits gloo and HCCL.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def gather_once(idle: nn.Module) -> None:
    """FSDP2's mixed-precision accumulation fails on a unit that has never been gathered, as an idle tower has not."""
    for module in idle.modules():
        if isinstance(module, FSDPModule):
            module.unshard()
            module.reshard()


def prepare_backward(root: nn.Module, mesh: Mesh, is_last: bool) -> None:
    """Without PP, DDP reduces once a step and FSDP2 every micro-batch, so that it keeps no whole gradients.

    A pipeline's schedule takes this over, and reduces once a step in both modes.
    """
    if isinstance(root, FSDPModule) and mesh.layout.dp > mesh.layout.dp_shard:
        root.set_requires_gradient_sync(is_last)


def release_gathered_weights(root: nn.Module) -> None:
    """A forward pass with no backward pass leaves copies behind, which an update would make stale."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
