"""A checked job: all that its ranks need to know, and its description for people and for plan.json."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conf.schema import Recompute, Settings
from models.checkpoint_files import StoredWeights
from models.saved_runs import Weight
from models.source import Source
from ops.registry import Kernels
from ops.traits import Traits
from planning.costs import Flops
from planning.data_plan import DataPlan
from planning.hardware import Placement
from planning.operators import Choice
from planning.resume import Start

_NEXT_LINE = "\n" + " " * 14
_MEMORY_COUNTS = "weights, gradients and optimizer state; activations come on top"


@dataclass(frozen=True)
class Plan:
    settings: Settings
    placement: Placement
    source: Source
    weights: StoredWeights | None  # None: random, or not looked for
    data: DataPlan
    stage_layers: list[range]
    traits: Traits
    operators: dict[str, Choice]
    fp8_layers: list[str]
    recompute: Recompute
    parameters: int
    trainable_parameters: int
    flops: Flops
    stage_memory_gib: list[float]
    warnings: list[str]
    described_weights: dict[str, Weight] = field(default_factory=dict)
    model_files: Path | None = None  # all of an export but its weights; None where the tokenizer is not at hand
    start: Start = field(default_factory=Start)
    identity: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        assert self.data.steps is not None
        return self.data.steps

    @property
    def kernels(self) -> Kernels:
        return {key: choice.kernel for key, choice in self.operators.items()}

    @property
    def needed_gib(self) -> float:
        """The lower bound for one device or, where all ranks share one memory, for that."""
        layout = self.placement.layout
        if self.placement.memory_is_shared:
            return sum(self.stage_memory_gib) * layout.node_size / layout.pp
        return max(self.stage_memory_gib)

    @property
    def fits(self) -> bool | None:
        return None if self.placement.memory_gib is None else self.needed_gib <= self.placement.memory_gib

    def to_json(self) -> dict[str, Any]:
        layout, model = self.placement.layout, self.settings.model
        return {
            "model": {"path": model.path, "revision": self.source.revision, "type": self.source.config["model_type"]},
            "tokenizer": {"path": model.tokenizer_path or model.path, "revision": self.source.tokenizer_revision},
            "parameters": self.parameters,
            "trainable_parameters": self.trainable_parameters,
            "device": self.placement.device,
            "precision": self.placement.precision,
            "recompute": self.recompute,
            "world_size": layout.world_size,
            "nodes": layout.nodes,
            "layout": {axis: getattr(layout, axis) for axis in ("dp", "tp", "pp", "cp", "ep")},
            "data_parallel": layout.data_parallel,
            "stage_layers": [len(layers) for layers in self.stage_layers],
            "ops": {key: kernel.name for key, kernel in self.kernels.items()},
            "pinned_ops": {key: op.pinned_because for key, op in self.operators.items() if op.pinned_because},
            "fp8_layers": len(self.fp8_layers),
            "rows": self.data.train.rows,
            "steps": self.data.steps,
            "memory_gib": max(self.stage_memory_gib),
            "memory_counts": _MEMORY_COUNTS,
            "fits": self.fits,
            "warnings": self.warnings,
        }

    def describe(self) -> str:
        settings, layout = self.settings, self.placement.layout
        name = settings.model.path or settings.model.name
        start = "pretrained" if settings.model.pretrained else "random"
        revision = f" at {self.source.revision[:12]}" if self.source.revision else ""
        holder = "the host's" if self.placement.memory_is_shared else "a device's"
        capacity = f" of {holder} {self.placement.memory_gib:.0f} GiB" if self.placement.memory_gib else ""
        stages = " + ".join(str(len(layers)) for layers in self.stage_layers)
        operators = [f"{key}: {choice.describe()}" for key, choice in self.operators.items()]
        nodes = f" on {layout.nodes} nodes" if layout.nodes > 1 else ""
        fp8 = f", FP8 ({settings.fp8.format}) in {len(self.fp8_layers)} linear layers" if settings.fp8 else ""
        lines = {
            "model": f"{name}{revision} ({self.source.config['model_type']}, {start})",
            "parameters": f"{self.parameters:,}, of which {self.trainable_parameters:,} train",
            "devices": f"{layout.world_size} x {self.placement.device}{nodes}, {self.placement.precision}{fp8}",
            "recompute": self.recompute,
            "layout": f"dp {layout.dp} ({layout.data_parallel}) x tp {layout.tp} x pp {layout.pp} ({stages} layers)",
            "memory": f"at least {self.needed_gib:.2f} GiB{capacity} ({_MEMORY_COUNTS})",
            "data": _NEXT_LINE.join(self.data.describe()),
            "steps": self._describe_steps(),
            "operators": _NEXT_LINE.join(operators),
            "checkpoints": self._describe_checkpoints(),
            "output": str(settings.output_dir),
        }
        return "\n".join(["Plan", *(f"  {topic:<12}{text}" for topic, text in lines.items())])

    def _describe_steps(self) -> str:
        train, data = self.settings.train, self.settings.data
        count = "an unknown number" if self.data.steps is None else f"{self.data.steps:,}"
        size = (
            f"{train.global_batch_tokens:,} tokens"
            if train.global_batch_tokens
            else f"{train.global_batch_size} samples"
        )
        packed, lr = "packed" if data.packing else "padded", self.settings.optimizer.lr
        return f"{count} of {size}, up to {data.max_length:,} tokens a sample, {packed}, lr {lr:g}"

    def _describe_checkpoints(self) -> str:
        keys = self.settings.checkpoint
        if keys is None:
            return "none"
        times = [f"every {n:,} {unit}(s)" for n, unit in ((keys.save_steps, "step"), (keys.save_epochs, "epoch")) if n]
        text = f"{', '.join([*times, 'at the end'])}, keeping {keys.keep_max or 'all'}"
        if self.start.candidates:
            verb = "resuming from" if self.start.load_optimizer else "starting from the weights of"
            text += f"; {verb} {self.start.candidates[0].folder}"
        return text
