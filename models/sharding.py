"""Turns a whole meta-device model into one rank's stage. The order of the steps matters, so it stands here once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from conf.schema import Recompute
from models.balancing import add_balancing_loss
from models.families import Family, balancing_weight
from models.operators import install_operators
from models.stage import Stage, cut_to_stage
from models.vision.adapter import VisionAdapter
from ops.registry import Kernels
from parallel.data_parallel import gather_once, shard_data_parallel
from parallel.mesh import Mesh
from parallel.recompute import recompute_in_backward
from parallel.tensor import separate_dropout, shard_block, shard_experts, shard_vocabulary


def shard_model(
    model: Any,
    family: Family,
    vision: VisionAdapter | None,
    *,
    layers: range,
    mesh: Mesh,
    kernels: Kernels,
    dtype: torch.dtype,
    recompute: Recompute,
    fill: Callable[[nn.Module], None],
) -> Stage:
    """`fill` gives the model its values, once it is sharded and has storage."""
    install_operators(model, family, kernels)
    routers = _routers(model.get_submodule(family.decoder).layers, family)
    head_name = cut_to_stage(model, family, layers, mesh.is_first_stage, mesh.is_last_stage)
    predictions = kernels["cross_entropy_loss_implementation"].load()
    stage = Stage(model, family, vision, predictions, head_name, mesh, dtype)
    decoder = model.get_submodule(family.decoder)
    decoder_layers = [decoder.layers[index] for index in layers]
    tower = family.tower if mesh.is_first_stage else None
    tower_layers = list(model.get_submodule(tower.layers)) if tower else []

    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)  # no update needs a master copy
    if mesh.layout.tp > 1:
        _shard_tensors(model, family, decoder_layers, mesh)
    if routers and (weight := balancing_weight(family, model.config.get_text_config())):
        stage.balancing_weight = weight / len(routers)
        for layer, router in _routers(decoder_layers, family).items():
            add_balancing_loss(layer, router, kernels["load_balancing_loss_implementation"].load())
    for layer in {"none": [], "vision": tower_layers, "full": tower_layers + decoder_layers}[recompute]:
        recompute_in_backward(layer)

    vision_units = [model.get_submodule(name) for name in tower.roots] if tower else []
    units = tower_layers + vision_units + decoder_layers
    # The loss reads the head's weight without calling its module, so the root must gather it.
    if mesh.is_first_stage and not (stage.is_tied and mesh.is_last_stage):
        units.append(decoder.embed_tokens)
    shard_data_parallel(stage, units, mesh, dtype)
    fill(stage.to_empty(device=mesh.device).model)
    for unit in vision_units:
        gather_once(unit)
    return stage


def head_norm_parameters(stage: Stage) -> set[nn.Parameter]:
    """The weights that TP replicates although each rank applies them to its own heads only."""
    endings = tuple(f".{norm}.weight" for norm in stage.family.head_norms)
    return {parameter for name, parameter in stage.model.named_parameters() if name.endswith(endings)}


def _shard_tensors(model: Any, family: Family, layers: list[nn.Module], mesh: Mesh) -> None:
    for module in (model.get_submodule(family.decoder).embed_tokens, model.lm_head):
        if module is not None:
            shard_vocabulary(module, mesh)
    for layer in layers:
        modules = dict(layer.named_modules())
        for name, block in family.blocks.items():
            if f"{name}.{block.row}" in modules:
                shard_block(modules[name], block.columns, block.row, mesh)
        if family.experts in modules:
            shard_experts(modules[family.experts], mesh)
        if "self_attn" in modules and model.config.get_text_config().attention_dropout:
            separate_dropout(modules["self_attn"], mesh)


def _routers(layers: list[nn.Module], family: Family) -> dict[nn.Module, nn.Module]:
    return {layer: module for layer in layers for name, module in layer.named_modules() if name == family.router}
