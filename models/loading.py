"""Gives a sharded stage its values. No rank holds more than one whole tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from models.checkpoint_files import StoredWeights
from ops.randomness import seed_everything
from parallel.shards import local, local_box


@torch.no_grad()
def fill_model(
    model: nn.Module, skeleton: Any, weights: StoredWeights | None, seed: int, with_parameters: bool
) -> None:
    """Read this rank's share of `weights`, or draw random ones. `skeleton` is the whole model on the meta device."""
    for name, module in model.named_modules():
        parameters = dict(module.named_parameters(recurse=False)) if with_parameters else {}
        # Rotary frequencies are in no checkpoint.
        computed: dict[str, torch.Tensor] = dict(module.named_buffers(recurse=False))
        if weights is None:
            computed |= parameters
        else:
            for key, parameter in parameters.items():
                # A tied weight that is stored twice is read once.
                for stored in {stored.place: stored for stored in weights.by_parameter[f"{name}.{key}"]}.values():
                    stored.read_into(local(parameter), local_box(parameter))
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
        tensor.fill_(torch.nan)
    path = name.split(".")
    ancestors = (skeleton.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1))
    next(ancestor for ancestor in ancestors if isinstance(ancestor, PreTrainedModel))._init_weights(module)
    yield module
    module.to_empty(device="meta", recurse=False)
