"""Keeps any optimizer's state on the host, and brings it to the device a few weights at a time for the update."""

from typing import Any

import torch
from torch import Tensor

from parallel.shards import local

BUCKET_ELEMENTS = 2**26


def on_host(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor that is sharded as `like` is."""
    return torch.empty_like(like.detach(), dtype=dtype, device="cpu")


@torch.no_grad()
def step_from_host(optimizer: torch.optim.Optimizer) -> None:
    groups = optimizer.param_groups
    try:
        for group in groups:
            bucket: list[Tensor] = []
            for parameter in group["params"]:
                bucket += [parameter] if parameter.grad is not None else []
                if sum(local(member).numel() for member in bucket) >= BUCKET_ELEMENTS:
                    _step(optimizer, group, bucket)
                    bucket = []
            _step(optimizer, group, bucket)
    finally:
        optimizer.param_groups = groups


def _step(optimizer: torch.optim.Optimizer, group: dict[str, Any], bucket: list[Tensor]) -> None:
    homes = {parameter: _of_its_size(optimizer.state[parameter], parameter) for parameter in bucket}
    for parameter, kept in homes.items():
        for key, tensor in kept.items():
            optimizer.state[parameter][key] = brought = torch.empty_like(parameter.detach(), dtype=tensor.dtype)
            local(brought).copy_(local(tensor))
    optimizer.param_groups = [group | {"params": bucket}]
    optimizer.step()
    for parameter, kept in homes.items():
        for key, tensor in _of_its_size(optimizer.state[parameter], parameter).items():
            optimizer.state[parameter][key] = home = kept[key] if key in kept else on_host(tensor)
            local(home).copy_(local(tensor))


def _of_its_size(state: dict[str, Any], parameter: Tensor) -> dict[str, Tensor]:
    return {
        key: value
        for key, value in state.items()
        if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape
    }
