"""Gives a sharded stage its values. No rank holds more than one whole tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from models.building import stored_tensors
from models.matching import StoredWeights
from ops.randomness import seed_everything
from parallel.shards import local, local_box


@torch.no_grad()
def fill_model(
    model: nn.Module, skeleton: Any, weights: StoredWeights | None, seed: int, with_parameters: bool
) -> None:
    """Read this rank's share of `weights`, or draw random ones. `skeleton` is the whole model on the meta device."""
    kept = stored_tensors(model)
    for name, module in model.named_modules():
        computed: dict[str, torch.Tensor] = {}
        for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            full_name = f"{name}.{key}".lstrip(".")
            is_tied_copy = isinstance(tensor, nn.Parameter) and full_name not in kept
            if is_tied_copy or (full_name in kept and not with_parameters):
                continue
            if weights is None or full_name not in weights.by_parameter:
                computed[key] = tensor  # rotary frequencies, for one, are in no checkpoint
                continue
            # A tied weight that is stored twice is read once.
            for stored in {stored.place: stored for stored in weights.by_parameter[full_name]}.values():
                stored.read_into(local(tensor), local_box(tensor))
        if computed:
            # Seeded by name and drawn whole, so that no layout changes the values.
            seed_everything(seed, "initialise", name)
            with _initialised(skeleton, name, local(next(iter(computed.values()))).device) as whole:
                for key, tensor in computed.items():
                    values = getattr(whole, key)[local_box(tensor)]
                    if values.isnan().any():
                        raise RuntimeError(f"transformers did not initialise {name}.{key}.")
                    local(tensor).copy_(values)


@contextmanager
def _initialised(skeleton: Any, name: str, device: torch.device) -> Iterator[nn.Module]:
    """One module of the skeleton, given storage and its stock initial values for a moment."""
    module = skeleton.get_submodule(name).to_empty(device=device, recurse=False)
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
    path = name.split(".") if name else []
    ancestors = (skeleton.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1))
    next(ancestor for ancestor in ancestors if isinstance(ancestor, PreTrainedModel))._init_weights(module)
    yield module
    module.to_empty(device="meta", recurse=False)
