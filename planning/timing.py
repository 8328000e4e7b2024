"""The one model of time: what a chip does in a second, and from that a step. docs/planner.md gives it.

benchmarks.roofline applies these rates to each kernel of a traced step. Here the kernels are counted by formula.
"""

import math
import os
from dataclasses import dataclass, replace
from typing import NamedTuple

from conf.schema import Settings
from data.prefixes import least_repeated
from ops.device import DTYPES, count_threads, measure_cpu
from parallel.devices import Devices
from parallel.layout import Layout
from planning.inventory import Held
from planning.workload import Workload


@dataclass(frozen=True)
class Chip:
    name: str
    flops: float  # of large products in bf16; FP8's run twice as fast
    memory_bytes: float
    peak_tflops: float
    fp32_speed: float
    launch_seconds: float = 10e-6  # of the host, for each kernel
    call_seconds: float = 40e-6  # of a collective, however small
    attention_speed: float = 6 / 7  # its backward pass makes the scores again
    is_host: bool = False  # so launches and collectives hide behind nothing


# What large kernels reach: 71% of the products' peak, and 84% of the memory's.
CHIPS = {
    "cuda": Chip("H100", 700e12, 2.8e12, 989, 1 / 14),
    "npu": Chip("Atlas A2", 250e12, 1.35e12, 354, 1 / 4),
    "cpu": Chip("CPU core", 50e9, 10e9, 0.05, 1, 20e-6, 300e-6, 0.4, is_host=True),
}
_OF_MANY_THREADS = 0.7  # the share of their cores that one rank's threads use
_MOST_MEASURED_CORES = 8
_GLOO_SHARE = 0.01  # of the memory's rate
_NEVER_HIDDEN = 0.2  # of FSDP2's traffic, which otherwise runs beside the arithmetic
_EXPOSED_OF_TP = 0.25
_STAGE_SECONDS = 5e-4  # for a schedule to pass a micro-batch on
_UNEVEN = 0.05  # real micro-batches differ, and a pipeline moves at the pace of the longest under way
_AGAIN = {"full": 1.0, "selective": 2 / 3}  # of a layer's forward pass
# These are fitted to the roofline's traces.
_LAUNCHES = {"layer": 60, "adapter": 55, "experts": 40, "fsdp": 25, "fp8": 30}  # of one layer, forward and backward
_PASSES_OVER_KEPT = 4.5  # what all but the products move, over the bytes that a layer keeps
_ENGINE_ROWS = 256
_TRANSFER_BYTES = 2e9
_BYTES_A_LOGIT = 16
_BYTES_AN_UPDATE = 44  # of a weight: the optimizer, the gradient's norm and its clipping


class Seconds(NamedTuple):
    compute: float
    communication: float
    bubble: float


@dataclass(frozen=True)
class Machine:
    """Rates are a rank's, each second."""

    chip: Chip
    link_bytes: float
    network_bytes: float
    node_size: int

    @classmethod
    def of(cls, settings: Settings, devices: Devices, node_size: int, measures: bool = False) -> "Machine":
        """A CPU's rates are usual ones, so that a job always gets the same layout, unless it `measures` them."""
        hardware, chip = settings.hardware, CHIPS[devices.type]
        node_size, link = min(node_size, hardware.node_devices or node_size), hardware.link_gb_s * 1e9
        if chip.is_host:
            cores = min(count_threads(node_size), len(os.sched_getaffinity(0)) / node_size)
            usual = chip.flops, chip.memory_bytes
            busy = min(round(cores * node_size), _MOST_MEASURED_CORES)
            rates = measure_cpu(DTYPES[devices.precision], busy) if measures else usual
            flops, memory = (rate * max(min(cores, 1), _OF_MANY_THREADS * cores) for rate in rates)
            chip = replace(chip, flops=flops, memory_bytes=memory)
            link = min(link, _GLOO_SHARE * memory)
        else:
            speed = (devices.peak_tflops or chip.peak_tflops) / chip.peak_tflops
            chip = replace(chip, flops=chip.flops * speed * (chip.fp32_speed if devices.precision == "fp32" else 1))
        return cls(chip, link, hardware.network_gb_s * 1e9, node_size)

    def ring(self, size: float, ranks: int, stride: int) -> float:
        """A gather or a scatter of `size` bytes. Between nodes, a node's members send side by side."""
        rate = min(self.link_bytes, self.network_bytes * max(self.node_size // stride, 1))
        return size * (1 - 1 / ranks) / (self.link_bytes if ranks * stride <= self.node_size else rate)

    def all_to_all(self, size: float, ranks: int, stride: int) -> float:
        near = min(ranks, max(self.node_size // stride, 1))
        return size * ((near - 1) / self.link_bytes + (ranks - near) / self.network_bytes) / ranks

    def run(self, flops: float, read: float, moved: float, launches: float) -> float:
        """Products take the longer of their arithmetic and of reading their weights. All else moves bytes."""
        chip = self.chip
        device = max(flops / chip.flops, read / chip.memory_bytes) + moved / chip.memory_bytes
        return device + launches * chip.launch_seconds if chip.is_host else max(device, launches * chip.launch_seconds)


class _MicroBatches(NamedTuple):
    """Of the rank with the most work, in a usual step."""

    filled: int
    fillers: int
    tokens: float  # of a filled one, on average
    most_tokens: float

    @classmethod
    def of(cls, work: Workload, layout: Layout) -> "_MicroBatches":
        lengths, size, share = work.lengths, layout.micro_batch_size, work.step_rows / layout.dp
        rows, longest = math.ceil(round(share, 6)), lengths.longest_of(work.step_rows)
        if work.packs:
            tokens = max(share * lengths.mean, rows * lengths.tokens[0], longest)
            count = math.ceil(rows / max(size * work.max_length // lengths.mean, 1))
        else:
            tokens, count = rows * lengths.longest_of(size) if size > 1 else rows * lengths.mean, math.ceil(rows / size)
        count = max(count, layout.pp)
        count += -count % layout.pp if layout.virtual_stages > 1 else 0
        filled = min(count, rows)
        return cls(filled, count - filled, tokens / filled, max(tokens / filled, lengths.longest_of(rows)))


def time_step(work: Workload, layout: Layout, machine: Machine) -> Seconds:
    """With all that its task does for it."""
    task, passes = work.task, _time_passes(work, layout, machine)
    repeats = task.updates + _forward_passes(work)
    trained = max(work.inventory.held(layout, rank).trained_shard for rank in {0, layout.pp - 1})
    update = trained * _BYTES_AN_UPDATE / machine.chip.memory_bytes
    update += 2 * 4 * work.moments * trained / machine.network_bytes * layout.offload_optimizer  # about PCIe's rate
    compute, rollouts = passes.compute * repeats + update * task.updates, _time_rollouts(work, layout, machine)
    compute = max(compute, rollouts) if work.rollout and work.rollout.steps_ahead else compute + rollouts
    compute += _time_transfer(work, machine) if work.rollout else 0
    return Seconds(compute, passes.communication * repeats, passes.bubble * repeats)


def time_validation(work: Workload, layout: Layout, machine: Machine) -> float:
    """Of one global batch."""
    passes = forward_share(work) + _forward_passes(work)
    return passes * sum(_time_passes(work, layout, machine)) + _time_rollouts(work, layout, machine)


def forward_share(work: Workload) -> float:
    layer = work.inventory.layers[-1].held(Layout())
    return 1 / (2 + layer.trained / (layer.all or 1))


def _forward_passes(work: Workload) -> float:
    """The task's own and its companions', in passes forward and backward of the model that trains."""
    of_companions = sum(one.flops.per_token / 2 for one in work.companions) / work.flops.per_token
    return work.task.scoring_passes * forward_share(work) + of_companions


def _time_passes(work: Workload, layout: Layout, machine: Machine) -> Seconds:
    """A step's micro-batches, forward and backward."""
    batches = _MicroBatches.of(work, layout)
    count = batches.filled + batches.fillers
    usual, longest = (_time_stages(work, layout, machine, n, count) for n in (batches.tokens, batches.most_tokens))
    filler = _time_stages(work, layout, machine, 1, count) if batches.fillers else usual
    compute = batches.filled * max(usual) + batches.fillers * max(filler)
    waiting = _time_exchanges(work, layout, machine, batches.tokens)
    each, once = _time_sharing(work, layout, machine, count)
    exposed = each if machine.chip.is_host else max(each - max(usual), _NEVER_HIDDEN * each)
    ramp = sum(longest) - max(usual) + (layout.pp - 1) * (waiting + exposed)
    is_uneven = work.lengths.tokens[0] < work.lengths.tokens[-1]
    bubble = (ramp / layout.virtual_stages + _UNEVEN * is_uneven * compute) * (layout.pp > 1)
    return Seconds(compute, batches.filled * waiting + count * exposed + once, bubble)


def _time_stages(work: Workload, layout: Layout, machine: Machine, tokens: float, count: int) -> list[float]:
    """Of one of `count` micro-batches, on each pipeline rank."""
    size, tp, lengths, flops, inventory = work.element_bytes, layout.tp, work.lengths, work.flops, work.inventory
    own, uses_fsdp, forward = tokens / layout.cp, layout.uses_fsdp(work.element_bytes), forward_share(work)
    again = _AGAIN.get(layout.recompute.mode, 0) / layout.recompute.every * forward
    reduces = uses_fsdp and (layout.reshard_after_forward or (layout.pp == 1 and layout.dp_shard > 1))

    def copies(held: Held) -> float:
        """Summing the gradients in fp32, and FSDP2's or the precision's copies."""
        gathers = (2 if layout.reshard_after_forward else 1 / count) * (uses_fsdp or size < 4)
        return held.trained * (size + 8 + 4 * reduces) + gathers * 2 * size * (held.all if uses_fsdp else held.trained)

    held, kept, total = inventory.layers[-1].held(layout), work.activations.layers[-1], len(inventory.layers)
    attention = flops.per_token_pair * lengths.attended / machine.chip.attention_speed
    repeated = work.shares_prefixes * lengths.repeated_share(tokens)
    distinct = 1 - repeated * (repeated >= least_repeated(layout.recompute.mode, work.width, machine.chip.is_host))
    products = distinct * flops.per_token / (2 if work.uses_fp8 else 1) + attention
    moved = own * _PASSES_OVER_KEPT * kept.on_rank(layout, "none", round(lengths.attended)) * (1 + 0.5 * work.uses_fp8)
    moved += (inventory.unpacked.sizes != ()) * 2 * 4 * size * held.frozen  # from NF4, for each pass
    parts = {"adapter": work.has_adapter, "experts": work.top_k, "fsdp": uses_fsdp, "fp8": work.uses_fp8}
    launches = _LAUNCHES["layer"] + sum(_LAUNCHES[part] for part in parts if parts[part])
    layer = own * products / total / tp, size * held.all / forward, moved, launches
    stages = []
    for rank in range(layout.pp):
        layers = sum(map(len, layout.chunks(rank)))
        arithmetic, read, moved, kernels = (layers * (1 + again) * amount for amount in layer)
        seconds = machine.run(arithmetic, read, moved + layers * copies(held), kernels)
        if rank == 0 and lengths.image_share:
            images, tower = tokens * lengths.image_share / (tp if layout.shard_tower else 1), work.activations
            repeats = (1 + (layout.recompute.mode != "none") / 3) if inventory.tower_trains else 1 / 3
            patch = (tower.tower_layer.mlp_whole + tower.tower_layer.mlp_split) * tower.tower_layers * repeats
            seconds += machine.run(
                images * flops.per_image_token * max(repeats, 1),
                0,
                images * work.patches_per_token * _PASSES_OVER_KEPT * patch
                + sum(n * copies(unit.held(layout)) for unit, n in inventory.tower.items()),
                _LAUNCHES["layer"] * tower.tower_layers * repeats,
            )
        if rank == 0 and reduces:
            seconds += copies(inventory.embedding.held(layout)) / machine.chip.memory_bytes
        if rank == layout.pp - 1:
            labels, head = own * lengths.label_share / tp, inventory.head.held(layout)
            moved = labels * work.vocabulary * _BYTES_A_LOGIT + copies(head)
            seconds += machine.run(labels * flops.per_label, size * head.all / forward, moved, 0)
        stages.append(seconds)
    return stages


def _time_exchanges(work: Workload, layout: Layout, machine: Machine, tokens: float) -> float:
    """Those of TP, CP, EP and PP in one micro-batch. A layer that is recomputed repeats its own."""
    tp, layers = layout.tp, max(sum(map(len, layout.chunks(rank))) for rank in range(layout.pp))
    states = work.activations.layers[0].hidden * tokens / layout.cp
    # Unless the tokens are split, most of TP's sums run beside the layers' products.
    exposed = 1 if layout.sequence_parallel or machine.chip.is_host else _EXPOSED_OF_TP
    calls = (tp > 1) * (4 if layout.sequence_parallel else 2) + 4 * (layout.cp > 1) + 3 * (layout.ep > 1)
    in_layer = (
        calls * machine.chip.call_seconds
        + 4 * exposed * machine.ring(states, tp, 1)
        + 4 * machine.all_to_all(states / tp, layout.cp, tp)
    )
    in_layer += 2 * machine.all_to_all(states * work.top_k, layout.ep, tp)
    sent = machine.all_to_all(
        2 * states * layout.cp / layout.sequence_shards, min(layout.pp, 2), layout.data_ranks * tp
    )
    passes = 2 + _AGAIN.get(layout.recompute.mode, 0) / layout.recompute.every
    return layers * passes * in_layer + 2 * layout.virtual_stages * (sent + _STAGE_SECONDS * (layout.pp > 1))


def _time_sharing(work: Workload, layout: Layout, machine: Machine, count: int) -> tuple[float, float]:
    """Data parallelism's collectives: those of each of `count` micro-batches, and those of the step."""
    size, tp, gather, reduce, replicas = work.element_bytes, layout.tp, 0.0, 0.0, 0.0
    for unit, n in work.inventory.of_rank([range(len(work.inventory.layers))], True, True).items():
        for cut, trains, elements in unit.sizes:
            ep, ranks = (layout.ep, layout.expert_shard) if cut == "experts" else (1, layout.dp_shard)
            own = n * elements / layout.pp / ep / (1 if cut in ("whole", "tower") else tp)
            gather += machine.ring(size * own, ranks, tp * ep)
            reduce += machine.ring(4 * own * trains, ranks, tp * ep)
            replicas += 2 * machine.ring(4 * own * trains / ranks, layout.data_ranks // ranks // ep, tp * ep * ranks)
    if work.inventory.is_tied and layout.pp > 1:
        tied = 4 * work.inventory.embedding.held(layout).trained_shard
        replicas += 2 * machine.ring(tied, 2, layout.world_size - layout.data_ranks * tp)
    if layout.reshard_after_forward:
        return 2 * gather + reduce, replicas
    return (0.0, gather + reduce + replicas) if layout.pp > 1 else (reduce + gather / count, replicas)


def _time_rollouts(work: Workload, layout: Layout, machine: Machine) -> float:
    """Every completion is taken to run to its limit. A pipeline's stages take turns for each token."""
    task, size = work.task, work.element_bytes
    if not task.rollout_rows:
        return 0.0
    at_once = _ENGINE_ROWS if work.rollout else task.rollout_rows
    layout = Layout(dp=work.rollout.devices // work.rollout.tp, tp=work.rollout.tp) if work.rollout else layout
    own = math.ceil(work.step_rows / layout.dp)
    rounds, rows = math.ceil(own / at_once), min(own, at_once)
    weights = sum(unit.held(layout).all for unit in (*work.inventory.layers, work.inventory.head))
    cache = rows * sum(work.cached) * work.lengths.mean / work.max_length / layout.tp / layout.cp
    flops = rows * (work.flops.per_token + work.flops.per_label) * forward_share(work) / layout.tp
    launches = len(work.inventory.layers) * (_LAUNCHES["layer"] + _LAUNCHES["adapter"] * work.has_adapter) / 2
    launches *= not work.rollout  # an engine replays graphs
    return rounds * task.new_tokens * machine.run(flops, size * weights, size * cache, launches)


def _time_transfer(work: Workload, machine: Machine) -> float:
    """Of the weights to an engine, at the pace of a shared disk that writes and reads them."""
    whole = work.inventory.held(Layout().with_stage_layers([len(work.inventory.layers)]), 0)
    return 2 * work.element_bytes * whole.all / min(machine.network_bytes, _TRANSFER_BYTES)
