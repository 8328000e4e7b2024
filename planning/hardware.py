"""Settles which devices a job is for, and whether this machine has them."""

from dataclasses import dataclass

from conf.errors import UserError
from conf.layout import Layout
from conf.schema import DeviceType, Precision, Settings
from ops.detection import detect
from planning.layout import make_layout

_NAMES = {"npu": "Ascend NPU", "cuda": "CUDA GPU"}
_WAYS_ON = "To go on here, add dry_run=true to print the plan, or rehearse=true to try the job on CPU ranks."


@dataclass(frozen=True)
class Placement:
    device: DeviceType
    layout: Layout
    precision: Precision
    memory_gib: float | None
    memory_is_shared: bool  # by all ranks, as a host's is


def place(settings: Settings) -> Placement:
    hardware = settings.hardware
    found = detect(None if hardware.device == "auto" else hardware.device)
    on_cpu = found.device == "cpu"
    layout = make_layout(settings, accelerators=0 if on_cpu else found.count)
    if not (on_cpu or settings.dry_run or settings.rehearse):
        if not found.count:
            raise UserError(f"This machine has no {_NAMES[found.device]}: {found.why_none}. {_WAYS_ON}")
        if layout.world_size > found.count:
            raise UserError(
                f"The job needs {layout.world_size} devices, but this machine shows {found.count}. "
                f"Set hardware.devices={found.count} and a parallel layout that divides it. {_WAYS_ON}"
            )
    precision = settings.train.precision
    if precision == "auto":
        precision = "fp32" if on_cpu else "bf16"
    memory = hardware.memory_gib or found.memory_gib
    return Placement(found.device, layout, precision, memory, on_cpu and not hardware.memory_gib)
