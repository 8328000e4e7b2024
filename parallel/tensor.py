"""Tensor parallelism.

Weights are DTensors, so FSDP2 and checkpoints understand them. The arithmetic runs on their local parts,
with one collective at each end of a block: DTensor's own dispatch would plan every operator again for
every new pack length, and would reduce a block's input gradient once per projection.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Shard, distribute_tensor

from ops import fp8
from ops.collectives import enter_shards, sum_shards
from parallel.mesh import Mesh
from parallel.shards import chunk_bounds, local


def shard_block(block: nn.Module, columns: tuple[str, ...], row: str, mesh: Mesh) -> None:
    """Split a block whose `columns` projections fan out from its input and whose `row` projection ends it."""
    for name in columns:
        linear = block.get_submodule(name)
        _shard(linear, "weight", 0, mesh)
        if linear.bias is not None:
            _shard(linear, "bias", 0, mesh)
        linear.forward = partial(_column_forward, linear)
    last = block.get_submodule(row)
    _shard(last, "weight", 1, mesh)
    last.forward = partial(_row_forward, last, mesh)
    block.register_forward_pre_hook(partial(_enter_block, mesh), with_kwargs=True)


def shard_experts(experts: nn.Module, mesh: Mesh) -> None:
    """Split every expert's units. Each rank thus sees all tokens, and the router stays replicated."""
    _shard(experts, "gate_up_proj", 2, mesh)
    _shard(experts, "down_proj", 2, mesh)
    experts.register_forward_pre_hook(partial(_enter_experts, mesh))
    experts.register_forward_hook(lambda _, __, output: sum_shards(output, mesh.tp_group))


def shard_vocabulary(module: nn.Module, mesh: Mesh) -> None:
    """Split an embedding or an output head by token id."""
    _shard(module, "weight", 0, mesh)
    if isinstance(module, nn.Embedding):
        module.forward = partial(_embedding_forward, module, mesh)  # type: ignore[method-assign]


def separate_dropout(block: nn.Module, mesh: Mesh) -> None:
    """Give each rank's heads their own random numbers, and bring the ranks back in step afterwards."""
    seed_after = 0

    def diverge(*_: Any) -> None:
        nonlocal seed_after
        # Drawn from the shared stream, which recomputation rewinds, so a second pass gets the same seeds.
        seed_inside, seed_after = torch.randint(2**62, (2,), device="cpu").tolist()
        torch.manual_seed(seed_inside + mesh.tp_rank)

    def rejoin(*_: Any) -> None:
        torch.manual_seed(seed_after)

    block.register_forward_pre_hook(diverge)
    block.register_forward_hook(rejoin)


def _shard(module: nn.Module, name: str, dim: int, mesh: Mesh) -> None:
    whole = module.get_parameter(name)
    sharded = distribute_tensor(whole.detach(), mesh.devices["tp"], [Shard(dim)], src_data_rank=None)
    module.register_parameter(name, nn.Parameter(sharded, whole.requires_grad))


def _enter_block(mesh: Mesh, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if args:
        return (enter_shards(args[0], mesh.tp_group), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": enter_shards(kwargs["hidden_states"], mesh.tp_group)}


def _enter_experts(mesh: Mesh, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    hidden, chosen, shares = args
    return enter_shards(hidden, mesh.tp_group), chosen, enter_shards(shares, mesh.tp_group)


def _column_forward(linear: Any, hidden: Tensor) -> Tensor:
    return fp8.linear(linear, hidden, local(linear.weight), local(linear.bias))


def _row_forward(linear: Any, mesh: Mesh, hidden: Tensor) -> Tensor:
    output = sum_shards(fp8.linear(linear, hidden, local(linear.weight), None), mesh.tp_group)
    return output if linear.bias is None else output + linear.bias


def _embedding_forward(embedding: nn.Embedding, mesh: Mesh, ids: Tensor) -> Tensor:
    start, stop = chunk_bounds(embedding.num_embeddings, mesh.layout.tp, mesh.tp_rank)
    padding = embedding.padding_idx
    local_padding = padding - start if padding is not None and start <= padding < stop else None
    vectors = F.embedding((ids - start).clamp(0, stop - start - 1), local(embedding.weight), local_padding)
    return sum_shards(vectors * ((ids >= start) & (ids < stop))[..., None], mesh.tp_group)
