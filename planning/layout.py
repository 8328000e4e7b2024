"""Fits the parallel layout to the model and the devices. Imports no torch for a config with the usual keys."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from conf.errors import UserError
from conf.layout import Layout
from conf.schema import Parallel, Settings
from models.families import family_of

_SPLIT_BY_TP = {
    "num_attention_heads": "attention heads",
    "num_key_value_heads": "key-value heads",
    "intermediate_size": "MLP units",
}


@dataclass(frozen=True)
class Shape:
    """The sizes of a model that limit its layouts."""

    layers: int
    first_stage_layers: int  # the least: image features enter these, and do not travel between stages
    split_by_tp: dict[str, int]

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape":
        tower = family_of(config).tower
        try:
            return cls._read(config, tower.injections if tower else None)
        except (KeyError, TypeError):
            # Only transformers knows the defaults of the keys that a config.json leaves out.
            from models.building import parse_config

            return cls._read(parse_config(config).to_dict(), tower.injections if tower else None)

    @classmethod
    def _read(cls, config: dict[str, Any], injections: str | None) -> "Shape":
        text = config.get("text_config", config)
        for key in (*_SPLIT_BY_TP, "num_hidden_layers"):
            if text[key] < 1:
                raise UserError(f"The model's {key} is {text[key]}, but it must be at least 1. Check model.config.")
        if text["num_attention_heads"] % text["num_key_value_heads"]:
            raise UserError("The model's num_key_value_heads must divide its num_attention_heads. Check model.config.")
        if (width := config.get("vision_config", {}).get("out_hidden_size")) and width != text["hidden_size"]:
            raise UserError(
                f"The tower's features are {width} wide, but the decoder is {text['hidden_size']}. "
                f"Set model.config.vision_config.out_hidden_size={text['hidden_size']}."
            )
        first = len(config["vision_config"][injections]) if injections else 0
        layers = text["num_hidden_layers"]
        sizes = {what: text[key] for key, what in _SPLIT_BY_TP.items()}
        if family_of(config).experts:
            sizes["units an expert"] = text["moe_intermediate_size"]
        return cls(layers, min(max(first, 1), layers), sizes)


def check_model_split(parallel: Parallel, shape: Shape) -> None:
    sizes = shape.split_by_tp
    if undivided := [f"{size} {what}" for what, size in sizes.items() if size % parallel.tp]:
        valid = [tp for tp in range(1, min(sizes.values()) + 1) if not any(size % tp for size in sizes.values())]
        raise UserError(
            f"parallel.tp={parallel.tp} does not divide the model's {' or '.join(undivided)}. The nearest valid "
            f"value is parallel.tp={_nearest(parallel.tp, valid)}; this model allows {', '.join(map(str, valid))}."
        )
    most = shape.layers - shape.first_stage_layers + 1
    if parallel.pp > most:
        first = f", and its first stage needs {shape.first_stage_layers}" if shape.first_stage_layers > 1 else ""
        raise UserError(
            f"parallel.pp={parallel.pp} is too many stages: the model has {shape.layers} layers{first}. "
            f"The nearest valid value is parallel.pp={most}."
        )


def split_layers(shape: Shape, stages: int) -> list[range]:
    """As evenly as can be. The last stage has the head and the loss, so it gets no more than any other."""
    first = max(shape.first_stage_layers, -(-shape.layers // stages))
    each, extra = divmod(shape.layers - first, max(stages - 1, 1))
    counts = [first, *(each + (stage < extra) for stage in range(stages - 1))]
    return [range(end - count, end) for count, end in zip(counts, itertools.accumulate(counts), strict=True)]


def make_layout(settings: Settings, accelerators: int) -> Layout:
    """Without `hardware.devices` or `parallel.dp`, take every accelerator, or the least that the layout needs."""
    parallel, train = settings.parallel, settings.train
    replica = parallel.tp * parallel.pp
    least = replica * (parallel.dp or 1)
    nodes, each = _nodes_and_devices(settings, least, accelerators)
    devices = f"hardware.devices={each}" + (f" x cluster.nodes={nodes}" if nodes > 1 else "")
    if parallel.dp and nodes * each != least:
        fix = f"hardware.devices={least // nodes}" if least % nodes == 0 else "a cluster.nodes that divides it"
        raise UserError(
            f"{devices} is not parallel.tp x parallel.pp x parallel.dp = {least}. "
            f"Set {fix}, or parallel.dp=null to let data parallelism take the rest."
        )
    if nodes * each % replica:
        unit = replica // math.gcd(replica, nodes)
        raise UserError(
            f"parallel.tp={parallel.tp} x parallel.pp={parallel.pp} = {replica} does not divide {devices}. "
            f"The nearest valid value is hardware.devices={max(each // unit, 1) * unit}."
        )
    layout = Layout(
        nodes * each // replica, parallel.tp, parallel.pp, data_parallel=parallel.data_parallel, nodes=nodes
    )
    round_size = train.micro_batch_size * layout.dp
    if not settings.data.packing and train.global_batch_size % round_size:
        raise UserError(
            f"Without packing, train.micro_batch_size x dp = {train.micro_batch_size} x {layout.dp} must divide "
            f"train.global_batch_size={train.global_batch_size}. The nearest valid value is "
            f"train.global_batch_size={max(round(train.global_batch_size / round_size), 1) * round_size}."
        )
    return layout


def _nodes_and_devices(settings: Settings, least: int, accelerators: int) -> tuple[int, int]:
    """Only a cluster that has the key `nodes` has more than one."""
    hardware = settings.hardware
    nodes = settings.cluster.nodes if "nodes" in settings.cluster.model_fields_set else 1
    needed = math.ceil(least / (nodes or 1))
    if settings.parallel.dp:
        each = hardware.devices or (needed if nodes else min(needed, hardware.node_devices or needed))
    else:
        each = hardware.devices or hardware.node_devices or max(accelerators, needed)
    return nodes or math.ceil(least / each), each


def _nearest(value: int, valid: list[int]) -> int:
    return min(valid, key=lambda other: abs(other - value))
