"""Builds one rank's stage, and gives it its values. No rank holds more than one whole tensor at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from data.prefixes import least_repeated
from models.building import stored_tensors
from models.families import NOISE_KEY, balancing_weight
from models.lora import Adapter
from models.sharding import shard_model
from models.spec import ModelSpec
from models.stage import Stage
from models.weights import Box, StoredWeights
from ops.linear import local
from ops.nf4 import Packing
from ops.randomness import seed_everything
from ops.registry import Kernels
from parallel.layout import Recomputation, balance
from parallel.mesh import Mesh
from parallel.shards import local_box


@dataclass(frozen=True)
class Origin:
    """Where a model's starting values come from: stored weights, or else the seed."""

    skeleton: Any  # the whole model on the meta device, with no adapter
    weights: StoredWeights | None
    seed: int
    draws_on: torch.device

    @torch.no_grad()
    def read_into(self, name: str, shard: Tensor, box: Box) -> Tensor:
        if self.weights and name in self.weights.by_parameter:
            # A tied weight that is stored twice is read once.
            for stored in {stored.place: stored for stored in self.weights.by_parameter[name]}.values():
                stored.read_into(shard, box)
            return shard
        # Seeded by name and drawn whole, so that no layout changes the values. Rotary frequencies come this way too.
        path, _, key = name.rpartition(".")
        seed_everything(self.seed, "initialise", path)
        with _initialised(self.skeleton, path, self.draws_on) as whole:
            values = getattr(whole, key)[box]
            if values.isnan().any():
                raise RuntimeError(f"transformers did not initialise {name}.")
            return shard.copy_(values)

    def read(self, name: str, box: Box, device: torch.device) -> Tensor:
        """In fp32."""
        return self.read_into(name, torch.empty([edge.stop - edge.start for edge in box], device=device), box)


def build_model(
    spec: ModelSpec,
    mesh: Mesh,
    kernels: Kernels,
    dtype: torch.dtype,
    *,
    vision: Any,
    trains: bool,
    generates: bool,
    restore: Callable[[nn.Module], None] | None = None,
) -> Stage:
    """`vision` is the encoder's frontend. `restore` reads a checkpoint into the sharded model."""
    adapter, layout, model = spec.adapter, mesh.layout, spec.skeleton(with_adapter=True)
    if not trains:
        model.requires_grad_(False)
        layout, sizes = replace(layout, recompute=Recomputation("none")), spec.dimensions
        if sum(map(len, layout.stage_layers)) != sizes.layers:  # the layout has no split, or another model's
            layout = layout.with_stage_layers(balance(sizes.layers, layout.stages, sizes.first_stage_layers, 0, 0))

    def fill(own: nn.Module) -> None:
        # An adapter's random base is drawn again for a resume or an export, perhaps with another kind of device.
        origin = Origin(spec.skeleton(), spec.weights, spec.seed, torch.device("cpu") if adapter else mesh.device)
        fill_model(own, origin, adapter, with_parameters=restore is None or adapter is not None)
        if restore:
            restore(own)

    stage = shard_model(
        model,
        spec.family,
        vision,
        chunks=layout.chunks(mesh.pp_rank),
        mesh=mesh,
        kernels=kernels,
        dtype=dtype,
        recompute=layout.recompute,
        quantised=spec.quantised,
        generates=generates,
        fill=(lambda _: None) if mesh.device.type == "meta" else fill,
    )
    stage.has_adapter, stage.replaced = adapter is not None, adapter.shape.replaced if adapter else ()
    if shares_prefixes(spec, text := model.config.get_text_config(), kernels):
        stage.least_repeated = least_repeated(layout.recompute.mode, text.hidden_size, mesh.device.type == "cpu")
    return stage if trains else stage.eval()


def shares_prefixes(spec: ModelSpec, text_config: Any, kernels: Kernels) -> bool:
    """Only where that changes no result: each sample has its own dropout, and a router's load counts every token."""
    family, keys = spec.family, vars(text_config)
    sees_later = not keys.get("is_causal", True) or keys.get("use_bidirectional_attention")
    is_balanced = family.router_bias or (family.router and balancing_weight(family, text_config))
    noises = [value for key, value in keys.items() if isinstance(value, float) and NOISE_KEY.search(key)]
    has_own_states = sees_later or is_balanced or any(noises) or (spec.adapter and spec.adapter.dropout)
    return family.is_described and not has_own_states and kernels["attn_implementation"].name != "eager"


@torch.no_grad()
def fill_model(model: nn.Module, origin: Origin, adapter: Adapter | None, with_parameters: bool) -> None:
    """Give each tensor this rank's share of its values."""
    kept = stored_tensors(model)
    for path, module in model.named_modules():
        for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            name, shard = f"{path}.{key}".lstrip("."), local(tensor)
            is_tied_copy = isinstance(tensor, nn.Parameter) and name not in kept
            if is_tied_copy or (name in kept and not with_parameters):
                continue
            if adapter and adapter.fills(name):
                adapter.fill(name, shard, tensor, origin)
            elif packing := vars(module).get("packings", {}).get(key):
                if shard.numel():
                    shard.copy_(_read_packed(origin, name, packing, local_box(tensor), shard.device))
            else:
                origin.read_into(name, shard, local_box(tensor))


def _read_packed(origin: Origin, name: str, packing: Packing, own: Box, device: torch.device) -> Tensor:
    """`own` is FSDP2's part of the packed storage. A row is read whole, since its scales depend on all of it."""
    pairs = zip(packing.box[:-1], own, strict=False)
    rows = [slice(outer.start + inner.start, outer.start + inner.stop) for outer, inner in pairs]
    columns = slice(0, origin.skeleton.get_parameter(name).shape[-1])
    return packing.pack(origin.read(name, (*rows, columns), device))[..., own[-1]]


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
