"""What a model costs in memory and arithmetic, counted from its skeleton."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from conf.layout import Layout
from conf.schema import Precision
from data.samples import RowSize
from models.families import Family
from ops.detection import GIB


def state_gib(
    model: Any, family: Family, stages: list[range], layout: Layout, precision: Precision, moments: int
) -> list[float]:
    """For each stage, one rank's weights, gradients and optimizer state: a lower bound of its peak memory."""
    totals = [0.0] * len(stages)
    tied = model.lm_head.weight is model.get_submodule(family.embedding).weight
    for name, parameter in model.named_parameters():
        if (layer := family.layer_of(name)) is not None:
            owners = {next(stage for stage, layers in enumerate(stages) if layer in layers)}
        elif name.startswith(family.embedding):
            owners = {0, len(stages) - 1} if tied else {0}
        else:
            owners = {len(stages) - 1 if family.part_of(name) == "language" else 0}
        elements = parameter.numel() / (layout.tp if family.is_split_by_tp(name) else 1)
        for stage in owners:
            totals[stage] += elements * _bytes_an_element(parameter.requires_grad, layout, precision, moments) / GIB
    return totals


def _bytes_an_element(trains: bool, layout: Layout, precision: Precision, moments: int) -> float:
    computed = 4 if precision == "fp32" else 2
    kept, gradient = (4 * (1 + moments), 4) if trains else (computed, 0)
    if layout.pp > 1 and layout.dp_shard > 1:
        # A pipeline keeps a stage's weights gathered, and its gradients whole, until the step's end.
        return kept / layout.dp_shard + computed + gradient
    return (kept + gradient) / layout.dp_shard


@dataclass(frozen=True)
class Flops:
    """Useful arithmetic, forward and backward: not recomputation, padding, a tower's attention or a delta rule."""

    per_token: float
    per_token_pair: float
    per_label: float
    per_image_token: float

    @classmethod
    def of(cls, model: Any, family: Family, patches_per_token: int) -> "Flops":
        per_token = per_image_token = 0.0
        tower_trains = any(p.requires_grad and family.part_of(name) == "vision" for name, p in model.named_parameters())
        for name, parameter in model.named_parameters():
            part = family.part_of(name)
            # The forward pass, the inputs' gradient if anything earlier trains, and the weight's own.
            passes = 1 + (part == "language" or tower_trains) + parameter.requires_grad
            flops = 2 * passes * parameter.numel() * (parameter.ndim > 1)
            if family.is_of_experts(name):
                flops *= model.config.get_text_config().num_experts_per_tok / len(parameter)
            if part != "language":
                per_image_token += flops * (patches_per_token if part == "vision" else 1)
            elif family.layer_of(name) is not None:
                per_token += flops
        layers = model.get_submodule(family.decoder).layers
        query_width = sum(layer.self_attn.o_proj.in_features for layer in layers if hasattr(layer, "self_attn"))
        head = model.lm_head.weight
        return cls(per_token, 6 * query_width, 2 * (2 + head.requires_grad) * head.numel(), per_image_token)

    def of_row(self, size: RowSize) -> float:
        return (
            self.per_token * size.tokens
            + self.per_token_pair * sum(length**2 for length in size.lengths)
            + self.per_label * size.labels
            + self.per_image_token * size.image_tokens
        )

    def count(self, sizes: Iterable[RowSize]) -> float:
        return sum(map(self.of_row, sizes))
