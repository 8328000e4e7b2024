"""All that a job's memory and time depend on, apart from how it is laid out."""

import functools
import itertools
import math
from dataclasses import dataclass

from conf.layout import Layout
from models.sharding import Recomputation
from planning.activations import Activations
from planning.costs import Flops
from planning.inventory import Inventory
from planning.shape import Shape


@dataclass(frozen=True)
class Workload:
    """Every sample is taken to be full, and every token to be labelled."""

    shape: Shape
    inventory: Inventory
    activations: Activations
    flops: Flops
    element_bytes: int  # of the precision
    moments: int  # of the optimizer
    vocabulary: int
    top_k: int
    has_full_logits: bool
    max_length: int
    step_tokens: int
    image_share: float  # of the tokens
    most_image_share: float  # in one row
    patches_per_token: int

    @property
    def layer_flops(self) -> float:
        """Of one token in one layer."""
        return (self.flops.per_token + self.flops.per_token_pair * self.max_length) / len(self.inventory.layers)

    def stage_layers(self, layout: Layout, counts: list[int] | None) -> list[range]:
        if counts is None:
            # The tower runs whole on every rank of the first stage, unless TP splits it.
            repeats = layout.cp * (1 if layout.shard_tower else layout.tp)
            ends = self.flops.per_image_token * self.image_share * repeats, self.flops.per_label
            first, last = (flops / self.layer_flops for flops in ends)
            counts = balance(len(self.inventory.layers), layout.stages, self.shape.first_stage_layers, first, last)
        return [range(end - count, end) for count, end in zip(counts, itertools.accumulate(counts), strict=True)]


@dataclass(frozen=True)
class Arrangement:
    layout: Layout
    stage_layers: list[range]
    recompute: Recomputation
    micro_batch_size: int

    def chunks(self, rank: int) -> list[range]:
        return self.stage_layers[rank :: self.layout.pp]

    def micro_batches(self, work: Workload) -> tuple[int, int]:
        """How many a rank runs in a step, and the tokens of one."""
        samples = math.ceil(work.step_tokens / work.max_length / self.layout.dp)
        count = max(math.ceil(samples / self.micro_batch_size), self.layout.pp)
        count += -count % self.layout.pp if self.layout.virtual_stages > 1 else 0
        return count, math.ceil(samples / count) * work.max_length


@functools.cache
def balance(layers: int, stages: int, least_first: int, before: float, after: float) -> list[int]:
    """Each layer goes to the stage with the least work. `before` and `after` are the two ends' own, in layers."""
    counts = [least_first, *[1] * (stages - 1)]
    extra = [before * (stage == 0) + after * (stage == stages - 1) for stage in range(stages)]
    for _ in range(layers - sum(counts)):
        # Of equals the later one, which holds fewer micro-batches at once.
        counts[min(reversed(range(stages)), key=lambda stage: counts[stage] + extra[stage])] += 1
    return counts
