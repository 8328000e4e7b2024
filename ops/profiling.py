"""The device's own profiler."""

from pathlib import Path
from typing import Any

import torch


def make_profiler(device: torch.device, folder: Path, name: str) -> Any:
    """It writes its trace into `folder` when it is stopped."""
    library: Any = torch.profiler
    options = {}
    if device.type == "npu":
        import torch_npu

        library = torch_npu.profiler
        options["experimental_config"] = library._ExperimentalConfig(profiler_level=library.ProfilerLevel.Level1)
    return library.profile(
        activities=[getattr(library.ProfilerActivity, kind) for kind in dict.fromkeys(["CPU", device.type.upper()])],
        on_trace_ready=library.tensorboard_trace_handler(str(folder), name),
        record_shapes=True,
        **options,
    )
