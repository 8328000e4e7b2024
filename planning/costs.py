"""A model's arithmetic, counted from its skeleton."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from data.samples import RowSize
from models.families import Family
from models.undescribed import find_layers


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
        text, layers = model.config.get_text_config(), find_layers(model, family)
        in_layers = {parameter for layer in layers for parameter in layer.parameters()}
        tower_trains = any(p.requires_grad and family.part_of(name) == "vision" for name, p in model.named_parameters())
        for name, parameter in model.named_parameters():
            part = family.part_of(name)
            # The forward pass, the inputs' gradient if anything earlier trains, and the weight's own.
            passes = 1 + (part == "language" or tower_trains) + parameter.requires_grad
            flops = 2 * passes * parameter.numel() * (parameter.ndim > 1)
            if ".experts." in name and parameter.ndim > 2:
                flops *= getattr(text, "num_experts_per_tok", 1) / len(parameter)
            if part != "language":
                per_image_token += flops * (patches_per_token if part == "vision" else 1)
            elif parameter in in_layers:
                per_token += flops
        query_width = text.hidden_size * len(layers)
        if family.is_described:
            query_width = sum(layer.self_attn.o_proj.in_features for layer in layers if hasattr(layer, "self_attn"))
        head = model.get_output_embeddings().weight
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
