"""Turns a whole meta-device model into one rank's stage. The order of the steps matters, so it stands here once."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from models.balancing import watch_router
from models.families import SCORE, Family, balancing_weight
from models.logits import LogitForm, read_logit_form
from models.lora import pack_weights
from models.operators import install_operators
from models.stage import Stage, WholeModel, cut_to_stage
from models.undescribed import find_layers, use_stock_attention
from models.vision.frontend import VisionFrontend
from ops.registry import Kernels, gradient_adder
from ops.vocabulary import TOKEN_ROWS
from parallel.data_parallel import finish_precision, gather_once, shard_data_parallel
from parallel.experts import shard_experts
from parallel.layout import Recomputation
from parallel.mesh import Mesh
from parallel.recompute import recompute_in_backward
from parallel.shards import local_box
from parallel.tensor import shard_block, shard_delta_net, shard_gathered, shard_vocabulary, slice_weights


def shard_model(
    model: Any,
    family: Family,
    vision: VisionFrontend | None,
    *,
    chunks: list[range],
    mesh: Mesh,
    kernels: Kernels,
    dtype: torch.dtype,
    recompute: Recomputation,
    quantised: Collection[str],
    generates: bool,
    fill: Callable[[nn.Module], None],
) -> Stage:
    """`fill` gives the model its values, once it is sharded and has storage."""
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)  # no update needs a master copy
    if not family.is_described:
        pack_weights(model, quantised, dtype)
        return _shard_whole(WholeModel(model, family, chunks, mesh, dtype), kernels, recompute, fill)
    stage, all_layers = Stage(model, family, chunks, mesh, dtype), model.get_submodule(family.layer_list)
    if family.is_derived and not family.classifies:
        stage.logit_form = read_logit_form(model, family) or LogitForm()
    install_operators(model, family, kernels, own_attention=generates or mesh.layout.tp * mesh.layout.cp > 1)
    all_routers = _find(all_layers, family.router)
    stage.head_name = cut_to_stage(model, family, chunks, mesh.is_first_stage, mesh.is_last_stage)
    stage.vision, stage.predictions = vision, kernels["cross_entropy_loss_implementation"].load()
    layers = {index: all_layers[index] for chunk in chunks for index in chunk}
    tower = family.tower if mesh.is_first_stage else None
    tower_layers = list(model.get_submodule(tower.layers)) if tower else []

    if mesh.layout.tp > 1:
        _shard_tensors(model, family, list(layers.values()), tower_layers, mesh)
    if mesh.is_last_stage:
        head = model.get_submodule(stage.head_name).weight
        stage.first_id, stage.vocabulary = local_box(head)[0].start, len(head)
    experts = list(_find(layers.values(), family.experts).values())
    for module in experts:
        shard_experts(module, mesh, family.splits_experts)
    pack_weights(model, quantised, dtype)
    if all_routers:
        stage.balancing_weight = balancing_weight(family, model.config.get_text_config()) / len(all_routers)
    for layer, router in _find(layers.values(), family.router).items():
        watch_router(layer, router, kernels["load_balancing_loss_implementation"].load())
    for module in tower_layers if recompute.mode != "none" else ():
        recompute_in_backward(module)
    for index, layer in layers.items():
        cheap = [module for name, module in layer.named_children() if name in family.mlps or name.endswith("norm")]
        for module in {"full": [layer], "selective": cheap}.get(recompute.of_layer(index), []):
            recompute_in_backward(module)

    vision_units = [model.get_submodule(name) for name in tower.roots] if tower else []
    units = [*tower_layers, *vision_units, *layers.values()]
    # The loss reads a tied weight without calling the embedding, so the root must gather that.
    if mesh.is_first_stage and not (stage.is_tied and mesh.is_last_stage):
        units.append(model.get_submodule(family.embedding))
    own_head = getattr(model, family.head) if mesh.is_last_stage else None
    shard_data_parallel(stage, units, experts if mesh.layout.ep > 1 else (), mesh, dtype, own_head)
    finish_precision(stage.to_empty(device=mesh.device), mesh, dtype, gradient_adder(kernels))
    fill(stage.model)
    for unit in vision_units:
        gather_once(unit)
    return stage


def partial_parameters(stage: Stage) -> set[nn.Parameter]:
    """The weights of which each TP rank computes only a term of the gradient, if TP does not split them."""
    family, layout = stage.family, stage.mesh.layout
    return {
        parameter
        for name, parameter in stage.model.named_parameters()
        if family.block_of(name, layout.shard_tower)
        or family.is_gathered(name)
        or name.endswith(TOKEN_ROWS)
        or name.startswith((f"{family.embedding}.lora_", f"{family.head}.lora_"))
        or (layout.sequence_parallel and family.part_of(name) == "language" and name != f"{SCORE}.weight")
    }


def _shard_whole(stage: Stage, kernels: Kernels, recompute: Recomputation, fill: Callable[[nn.Module], None]) -> Stage:
    model = stage.model
    use_stock_attention(model, kernels["attn_implementation"].name)
    layers = find_layers(model, stage.family)
    for layer in (layer for index, layer in enumerate(layers) if recompute.of_layer(index) == "full"):
        recompute_in_backward(layer)
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    ties = {name: first_names[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
    shard_data_parallel(stage, layers, (), stage.mesh, stage.dtype)
    stage.to_empty(device=stage.mesh.device)
    for name, first in ties.items():  # giving storage has untied them
        module, _, key = name.rpartition(".")
        setattr(model.get_submodule(module), key, model.get_parameter(first))
    finish_precision(stage, stage.mesh, stage.dtype, gradient_adder(kernels))
    fill(model)
    return stage


def _shard_tensors(model: Any, family: Family, layers: list[Any], tower_layers: list[Any], mesh: Mesh) -> None:
    embedding = getattr(model.get_submodule(family.decoder), family.embed)
    for module in filter(None, (embedding, None if family.classifies else getattr(model, family.head))):
        shard_vocabulary(module, mesh)
    groups = [(layers, family.blocks, mesh.layout.sequence_parallel)]
    if family.tower and mesh.layout.shard_tower:
        groups.append((tower_layers, family.tower.blocks, False))
    for members, blocks, splits in groups:
        for name, module in (child for layer in members for child in layer.named_children() if child[0] in blocks):
            block = blocks[name]
            shard_block(module, block.columns, block.rows, mesh, splits)
            vars(module)["tp_rank"] = mesh.tp_rank  # by which attention draws its dropout
            if block.sliced:
                slice_weights(module, block.sliced, mesh.tp_rank, mesh.layout.tp)
            if name == "linear_attn":
                shard_delta_net(module, mesh)
    for layer in (module for name in family.gathered for module in _find(layers, name).values()):
        shard_gathered(layer, mesh)


def _find(layers: Any, wanted: str | None) -> dict[nn.Module, nn.Module]:
    return {layer: module for layer in layers for name, module in layer.named_modules() if name == wanted}
