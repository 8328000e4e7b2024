"""Measures all that a job's memory and time depend on, apart from its layout: weights, arithmetic and activations."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from conf.schema import Precision, RolloutConfig, Settings
from conf.tasks import TaskSpec
from data.lengths import Lengths
from data.plan import DataPlan
from data.samples import RowSize
from models.building import head_of
from models.families import Family, experts_a_token, head_size, overall
from models.loading import shares_prefixes
from models.logits import bias_of
from models.source import Dimensions
from models.spec import ModelSpec
from models.undescribed import find_layers
from ops.device import DTYPES
from ops.footprints import KeptInFp8
from ops.registry import Kernels
from parallel.layout import Layout, balance
from planning.activations import Activations
from planning.inventory import Held, Inventory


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
                flops *= experts_a_token(text) / len(parameter)
            if part != "language":
                per_image_token += flops * (patches_per_token if part == "vision" else 1)
            elif parameter in in_layers:
                per_token += flops
        query_width = text.hidden_size * len(layers)
        joiners = [one for layer in layers for name, one in layer.named_modules() if name == "self_attn.o_proj"]
        if family.is_described and joiners and isinstance(joiners[0], nn.Linear):
            query_width = sum(joiner.in_features for joiner in joiners)
        head = head_of(model).weight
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


class Companion(NamedTuple):
    """A frozen model, of which each step makes one forward pass."""

    inventory: Inventory
    flops: Flops
    width: int  # of the states that a teacher leaves for each label

    @classmethod
    def of(cls, spec: ModelSpec, dtype: torch.dtype) -> "Companion":
        model, family = spec.skeleton().requires_grad_(False), spec.family
        width = 0 if family.classifies else spec.text_config.hidden_size
        return cls(Inventory.of(model, family, set(), dtype), Flops.of(model, family, 1), width)

    def held(self, layout: Layout, rank: int) -> Held:
        counts = balance(len(self.inventory.layers), layout.stages, 1, 0, 0)
        return self.inventory.held(layout.with_stage_layers(counts), rank)


@dataclass(frozen=True)
class Workload:
    """For memory, every sample is taken to be full and every token to be labelled. For time, `lengths` counts."""

    dimensions: Dimensions
    inventory: Inventory
    activations: Activations
    flops: Flops
    element_bytes: int  # of the precision
    moments: int  # of the optimizer
    width: int
    vocabulary: int
    top_k: int
    has_full_logits: bool
    max_length: int
    step_tokens: int
    lengths: Lengths
    step_rows: float
    most_image_share: float  # in one row
    patches_per_token: int
    task: TaskSpec
    packs: bool
    shares_prefixes: bool
    cached: list[int]
    uses_fp8: bool
    makes_head: bool  # DoRA makes the adapted head, which then gets a whole gradient
    sums_head: bool  # the loss multiplies by the head's own weight, which trains
    has_adapter: bool
    companions: list[Companion]
    rollout: RolloutConfig | None

    @property
    def layer_flops(self) -> float:
        """Of one token in one layer."""
        return (self.flops.per_token + self.flops.per_token_pair * self.lengths.attended) / len(self.inventory.layers)

    def split(self, layout: Layout, counts: list[int] | None) -> Layout:
        """Without `counts`, so that the stages have about equal work."""
        if counts is None:
            # The tower runs whole on every rank of the first stage, unless TP splits it.
            repeats = layout.cp * (1 if layout.shard_tower else layout.tp)
            lengths = self.lengths
            ends = (
                self.flops.per_image_token * lengths.image_share * repeats,
                self.flops.per_label * lengths.label_share,
            )
            first, last = (flops / self.layer_flops for flops in ends)
            counts = balance(len(self.inventory.layers), layout.stages, self.dimensions.first_stage_layers, first, last)
        return layout.with_stage_layers(counts)

    def micro_batches(self, layout: Layout) -> tuple[int, int]:
        """How many a rank runs in a step, and the tokens of one."""
        together, size = self.task.sequences_together, layout.micro_batch_size
        room = max(size, together) if self.packs else size * together
        sequences = math.ceil(self.step_tokens / self.max_length / together / layout.dp) * together
        count = max(math.ceil(sequences / room), layout.pp)
        count += -count % layout.pp if layout.virtual_stages > 1 else 0
        return count, max(math.ceil(sequences / count), together) * self.max_length


def read_workload(
    settings: Settings,
    precision: Precision,
    spec: ModelSpec,
    task: TaskSpec,
    data: DataPlan,
    kernels: Kernels,
    companions: Iterable[ModelSpec] = (),
) -> Workload:
    train, dtype, family, model = settings.train, DTYPES[precision], spec.family, spec.skeleton(with_adapter=True)
    for layer in (module for module in model.modules() if settings.fp8 and isinstance(module, nn.Linear)):
        vars(layer)["products"] = KeptInFp8()
    text, vision = model.config.get_text_config(), getattr(model.config, "vision_config", None)
    patches = getattr(vision, "spatial_merge_size", getattr(model.config, "scale_factor", 1)) ** 2
    lengths, shape, head = data.lengths, spec.adapter and spec.adapter.shape, head_of(model)
    # Without data of their own, users plan for another model's rows than the demo's.
    if not lengths or (settings.is_trial and not (settings.data.path or settings.data.mixture or spec.is_demo)):
        images = (0.5, 1.0) if data.survey.images else (0.0, 0.0)
        lengths = Lengths((data.max_length * task.sequences_together,), data.max_length, 1.0, *images, is_guess=True)
    rows = train.global_batch_tokens / lengths.mean if train.global_batch_tokens else train.global_batch_size
    if (count := data.train.rows) and data.lengths is lengths and (data.steps or 0) * rows >= count:
        rows = count / math.ceil(count / rows)  # an epoch's last step is short
    return Workload(
        dimensions=spec.dimensions,
        inventory=Inventory.of(model, family, spec.quantised, dtype),
        flops=Flops.of(model, family, patches),
        element_bytes=dtype.itemsize,
        moments=2 if "adam" in settings.optimizer.target.lower() else 0,
        width=text.hidden_size,
        vocabulary=1 if family.classifies else text.vocab_size,
        top_k=experts_a_token(text) if family.experts else 0,
        has_full_logits=kernels["cross_entropy_loss_implementation"].name == "eager",
        max_length=data.max_length,
        step_tokens=(train.global_batch_tokens or train.global_batch_size * data.max_length) * task.sequences_a_row,
        task=task,
        packs=settings.data.packing,
        shares_prefixes=settings.data.packing and not settings.fp8 and shares_prefixes(spec, text, kernels),
        cached=_cached_elements(model, family, data.max_length),
        lengths=lengths,
        step_rows=rows * task.sequences_a_row / task.sequences_together,
        most_image_share=1.0 if lengths.is_guess and data.survey.images else lengths.most_image_share,
        uses_fp8=settings.fp8 is not None,
        makes_head=bool(shape and shape.use_dora and family.head in shape.modules),
        sums_head=head.weight.requires_grad and bias_of(head) is None and not hasattr(head, "effective"),
        has_adapter=shape is not None,
        companions=[Companion.of(one, dtype) for one in companions],
        rollout=settings.rollout,
        patches_per_token=patches,
        activations=Activations.of(model, family, kernels, dtype),  # last, since it takes layers away
    )


def _cached_elements(model: Any, family: Family, length: int) -> list[int]:
    """What each layer remembers of one sequence while it generates. A delta net's fp32 state counts twice."""
    text = model.config.get_text_config()
    heads = overall(text, "num_key_value_heads") or overall(text, "num_attention_heads") or 1
    of_token = heads * (head_size(text, "qk_head_dim") + head_size(text, "v_head_dim"))
    nets: Any = (getattr(layer, "linear_attn", None) for layer in find_layers(model, family))
    return [2 * net.value_dim * net.head_k_dim if hasattr(net, "head_k_dim") else of_token * length for net in nets]
