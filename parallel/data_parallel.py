"""Data parallelism through FSDP2, which then does the mixed precision too.

DDP is FSDP2 on a mesh that only replicates, so both modes share one path for bf16, TP and PP.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor, Shard

from ops.linear import GradientSum, local
from parallel.compute_copies import ComputeCopies
from parallel.mesh import Mesh
from parallel.shards import as_shard_of


def shard_data_parallel(
    root: nn.Module,
    units: Iterable[nn.Module],
    experts: Collection[nn.Module],
    mesh: Mesh,
    dtype: torch.dtype,
    head: nn.Module | None = None,
) -> None:
    """Make each of `units` (inner ones first), and then the rest of `root`, one collective's worth of weights.

    `experts` are those that EP has spread.
    """
    if not mesh.layout.uses_fsdp(dtype.itemsize):
        return
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    vars(root)["needed_at_once"] = last = (root,) if head is None else (head, root)  # by the backward pass
    for unit in (*experts, *units, *last):
        devices = mesh.expert_devices if unit in experts else mesh.devices
        sharded = fully_shard(
            unit,
            mesh=devices["dp_replicate", "dp_shard"] if devices["dp_replicate"].size() > 1 else devices["dp_shard"],
            mp_policy=policy,
            reshard_after_forward=mesh.layout.reshard_after_forward and unit not in last,
            shard_placement_fn=partial(_choose_axis, devices["dp_shard"].size()),
        )
        # The loss is already divided by the step's global count. A plain sum also suits gloo and HCCL.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def finish_precision(root: nn.Module, mesh: Mesh, dtype: torch.dtype, add_gradient: Callable[..., None]) -> None:
    """Before the weights get their values. Where a gradient stays whole over a step, its layer sums it itself."""
    layers = [
        layer
        for layer in root.modules()
        if isinstance(layer, nn.Linear | nn.Embedding) and layer.weight.requires_grad and layer.weight.ndim == 2
        if "own_rows" not in vars(layer)
    ]
    if not isinstance(root, FSDPModule):
        copies = vars(root)["compute_copies"] = ComputeCopies(root, dtype)
        for layer in layers:
            vars(layer)["gradient_sum"] = GradientSum(*copies.sum_of(layer.weight), add_gradient)
    elif mesh.layout.sums_gradients(dtype.itemsize):
        groups = (fully_shard.state(unit)._fsdp_param_group for unit in root.modules() if isinstance(unit, FSDPModule))  # type: ignore[attr-defined]
        held = {one.sharded_param: one for group in groups if group for one in group.fsdp_params}
        for one in held.values():
            one.accumulate_unsharded_grad_if_needed = partial(_sum_in_fp32, one)
        for layer in layers:
            one = held[layer.weight]
            vars(layer)["gradient_sum"] = GradientSum(partial(_get_sum, one), partial(_put_sum, one), add_gradient)


def _sum_in_fp32(held: Any) -> None:
    """A unit may first run in the pass that reduces it, as a tower does. Its gradients must then be of one type."""
    type(held).accumulate_unsharded_grad_if_needed(held)
    if hasattr(held, "_unsharded_param"):
        held.to_accumulated_grad_if_needed()


def _get_sum(held: Any) -> Tensor | None:
    """FSDP2's own fp32 sum of the micro-batches that it has not reduced yet."""
    total = held.unsharded_accumulated_grad
    return total._local_tensor if isinstance(total, DTensor) else total


def _put_sum(held: Any, total: Tensor) -> None:
    held.unsharded_accumulated_grad = as_shard_of(held.unsharded_param, total)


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
def reducing_once(root: nn.Module, mesh: Mesh) -> Iterator[Callable[[Iterable[nn.Module]], None]]:
    """Around a pipeline's step, unless it reshards: weights stay gathered and gradients whole until the end.

    It gives a function to call before the last backward pass of some modules, which then hides their reduction.
    """
    if not isinstance(root, FSDPModule) or mesh.layout.reshard_after_forward or not torch.is_grad_enabled():
        yield lambda _: None
        return

    def reduce_next(modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if isinstance(module, FSDPModule):
                module.set_requires_gradient_sync(True)

    root.set_is_last_backward(False)
    root.set_reshard_after_backward(False)
    root.set_requires_gradient_sync(False)
    yield reduce_next
    # FSDP2 has no public way to reduce without a backward pass, and torch's pipeline has.
    holder: Any = SimpleNamespace(submod=root)
    PipelineStage.perform_reduce_grad(holder, 1)


def release_gathered_weights(root: nn.Module) -> None:
    """After the last pass before an update, which would make the copies stale. It completes the gradients too."""
    if not isinstance(root, FSDPModule):
        vars(root)["compute_copies"].release()
        return
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def staying_gathered(root: nn.Module, mesh: Mesh) -> Iterator[None]:
    """For many passes with no update between them."""
    last = vars(root).get("needed_at_once", ())
    units = [module for module in root.modules() if isinstance(module, FSDPModule) and module not in last]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
    yield
    for unit in units:
        unit.set_reshard_after_forward(mesh.layout.reshard_after_forward, recurse=False)
