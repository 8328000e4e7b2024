"""Which devices this machine has. torch is imported only where there is a driver to ask."""

import importlib.util
from ctypes import CDLL
from dataclasses import dataclass

import psutil

from conf.schema import DeviceType

GIB = 2**30
_BEST_FIRST: tuple[DeviceType, ...] = ("npu", "cuda", "cpu")


@dataclass(frozen=True)
class Found:
    device: DeviceType
    count: int = 0
    memory_gib: float | None = None  # of one accelerator, or of the whole host
    why_none: str = ""


def detect(device: DeviceType | None) -> Found:
    """Look for one type of device or, given None, for the best there is."""
    if device is None:
        return next(found for found in map(detect, _BEST_FIRST) if found.count)
    if device == "cpu":
        return Found("cpu", 1, psutil.virtual_memory().total / GIB)
    if device == "npu" and importlib.util.find_spec("torch_npu") is None:
        return Found("npu", why_none="torch_npu is not installed")
    if device == "cuda" and not _loads("libcuda.so.1"):
        return Found("cuda", why_none="there is no NVIDIA driver")

    import torch

    module = torch.get_device_module(device)
    if not module.is_available():
        return Found(device, why_none=f"torch {torch.__version__} sees none")
    return Found(device, module.device_count(), module.get_device_properties(0).total_memory / GIB)


def _loads(library: str) -> bool:
    try:
        CDLL(library)
    except OSError:
        return False
    return True
