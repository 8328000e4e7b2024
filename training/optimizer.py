"""The optimizer, the parameter groups that a sharded model needs, and keeping its state on the host."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw as update_by_adamw

from checkpointing.state import check_saveable
from conf.values import Component
from ops.linear import local
from parallel.shards import on_host, zeros_like

BUCKET_ELEMENTS = 2**26


class AdamW(torch.optim.AdamW):
    """torch's fused update, on this rank's own shards.

    On DTensors, torch works out the sharding of every operand again whenever the rate changes, which is every step.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            states = [self._state_of(weight) for weight in weights]
            update_by_adamw(
                [local(weight) for weight in weights],
                [local(weight.grad) for weight in weights],
                [local(state["exp_avg"]) for state in states],
                [local(state["exp_avg_sq"]) for state in states],
                max_exp_avg_sqs=[],
                state_steps=[state["step"] for state in states],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{key: group[key] for key in ("lr", "eps", "weight_decay", "amsgrad", "maximize", "fused")},
            )

    def _state_of(self, weight: Tensor) -> dict[str, Tensor]:
        if not (state := self.state[weight]):
            state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
            state["exp_avg"], state["exp_avg_sq"] = zeros_like(weight), zeros_like(weight)
        return state


def adamw(
    groups: list[dict[str, Any]], *, lr: float, betas: list[float], eps: float, weight_decay: float
) -> torch.optim.Optimizer:
    return AdamW(groups, lr, (betas[0], betas[1]), eps, weight_decay, fused=True)


def parameter_groups(parameters: Iterable[nn.Parameter], rates: Mapping[Tensor, float] = {}) -> list[dict[str, Any]]:
    """Norms and biases do not decay. Fused kernels refuse a mix of meshes, so each mesh has its own groups."""
    groups = defaultdict(list)
    for parameter in parameters:
        if parameter.requires_grad:
            mesh = parameter.device_mesh if isinstance(parameter, DTensor) else None
            groups[mesh, parameter.ndim > 1, rates.get(parameter)].append(parameter)
    return [
        {"params": members} | ({} if decays else {"weight_decay": 0.0}) | ({} if lr is None else {"lr": lr})
        for (_, decays, lr), members in groups.items()
    ] or [{"params": []}]


def lr_scales(optimizer: torch.optim.Optimizer, lr: float) -> list[float]:
    """Before the first step."""
    return [float(group["lr"]) / lr if lr and group.get("lr") is not None else 1.0 for group in optimizer.param_groups]


def check_optimizer(keys: Component) -> None:
    """One step on the CPU shows what state it keeps. One that cannot take that step is checked at the first save."""
    if keys.target == "training.optimizer.adamw":
        return
    weight = torch.nn.Parameter(torch.ones(256, 128))  # some factor only a matrix with sides this long
    weight.grad = torch.ones_like(weight)
    try:
        optimizer = keys.bind()(parameter_groups([weight]))
        optimizer.step()
    except Exception:  # the user's own class, which may need its device
        return
    for key, value in optimizer.state[weight].items():
        check_saveable(key, value, weight)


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
