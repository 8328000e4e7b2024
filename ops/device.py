"""One rank's device: its start-up, its memory and its speed."""

import ctypes
import functools
import itertools
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conf.environment import Rank
from conf.schema import DeviceType, Precision
from ops.products import multiply

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}
_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
_THREADS = torch.get_num_threads()
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_HCCL_LEAD_SECONDS = 60  # the device is to time out before its group does, or its log is lost
_DETERMINISTIC_ENVIRONMENT = {
    "cpu": {},
    "cuda": {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_ALGO": "Ring"},
    "npu": {"HCCL_DETERMINISTIC": "true", "CLOSE_MATMUL_K_SHIFT": "1"},
}


def start_device(device_type: DeviceType, rank: Rank, deterministic: bool, patience: timedelta) -> torch.device:
    """Claim this rank's device and join the other ranks."""
    if deterministic:
        for name, value in _DETERMINISTIC_ENVIRONMENT[device_type].items():
            os.environ.setdefault(name, value)
        torch.use_deterministic_algorithms(True)
    torch.set_num_threads(count_threads(rank.local_size))
    if device_type == "npu":
        seconds = int(os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(int(patience.total_seconds()))))
        patience = max(patience, timedelta(seconds=seconds + _HCCL_LEAD_SECONDS))
        configure_npu()
    device = torch.device("cpu")
    if device_type != "cpu":
        # Before any communicator exists: HCCL and NCCL bind theirs to the current device.
        device = torch.device(device_type, rank.local_index)
        torch.get_device_module(device).set_device(device)
    else:
        _tune_host_memory()
        if rank.world_size > 1:
            _stop_preempting()
    meeting: dict[str, Any] = {"init_method" if isinstance(rank.rendezvous, str) else "store": rank.rendezvous}
    dist.init_process_group(
        _BACKENDS[device_type], rank=rank.index, world_size=rank.world_size, timeout=patience, **meeting
    )
    return device


def _tune_host_memory() -> None:
    # Keep freed memory, as an accelerator's allocator does, or the kernel clears each micro-batch's pages anew.
    for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
        ctypes.CDLL(None).mallopt(option, value)
    # Each pack has another length, and oneDNN would keep gigabytes of kernels for those that are past.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def _stop_preempting() -> None:
    """Woken on a busy core, gloo's socket thread displaces the thread that holds its lock, and then spins on it."""
    with suppress(OSError):  # a sandbox may refuse, which costs only time
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # later threads inherit it


def count_threads(local_ranks: int) -> int:
    """Of each rank."""
    return _THREADS if "OMP_NUM_THREADS" in os.environ else max(1, _THREADS // local_ranks)


def set_patience(patience: timedelta) -> None:
    """A device mesh gives its groups their backend's default, whatever the world's is."""
    for group, (backend, _) in dist.distributed_c10d._world.pg_map.items():
        if backend != _BACKENDS["npu"]:
            _set_timeout(patience, group)


def configure_npu() -> None:
    import torch_npu

    # Prebuilt kernels, since each new pack length would compile again. Plain layouts, since FSDP2 copies raw storage.
    torch_npu.npu.set_compile_mode(jit_compile=False)
    torch_npu.npu.config.allow_internal_format = False


def configure_compiler(device: torch.device) -> None:
    """torch_npu would take over the compiler of a rehearsal's CPU ranks too, and ask for a chip."""
    if device.type == "cpu" and (hooks := sys.modules.get("torch_npu.utils._dynamo")):
        hooks.disable_register_inductor_npu()
        # Inductor loads this only if no device is registered yet, and importing torch_npu registers one.
        from torch._inductor.codegen import cpu_device_op_overrides  # noqa: F401


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, so that the host goes on. From any other, an NPU first finishes all its work."""
    if tensor.is_cpu and device.type in ("cuda", "npu"):
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def peak_memory_mib(device: torch.device) -> float:
    """The most that this rank has held: tensors on an accelerator, the resident set on a CPU."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return float(torch.get_device_module(device).max_memory_allocated(device)) / 2**20


def measure_tflops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of a few square matrix products, for devices whose peak is not configured."""
    size, seconds = 768 if device.type == "cpu" else 8192, []
    # A CPU without bf16 instructions does in fp32 what it can, and its rates differ much by the factors' layouts.
    for kind in {dtype, torch.float32} if device.type == "cpu" else {dtype}:
        matrix = torch.rand(size, size, device=device, dtype=kind)
        for left, right in [(matrix, matrix), (matrix, matrix.T), (matrix.T, matrix)] * 2:
            start = time.perf_counter()
            multiply(left, right)[0, 0].item()
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) / 1e12


@functools.cache
def measure_cpu(dtype: torch.dtype, cores: int) -> tuple[float, float]:
    """What a core does in a second while `cores` work: the flops of products, and the bytes of a pass.

    A shared server's cores slow each other down, and a model's weights come from memory and not from the caches.
    """
    width, before = 128 * dtype.itemsize, torch.get_num_threads()

    def measure(_: int) -> tuple[float, float]:
        torch.set_num_threads(1)
        vector, rows = torch.ones(2**24), torch.ones(width, width, dtype=dtype)
        weights = itertools.cycle(vector.to(dtype).view(-1, 2 * width, width))

        def train_a_layer() -> None:
            outputs = multiply(rows, (weight := next(weights)).T)
            multiply(outputs, weight), multiply(outputs.T, rows)

        flops = 12 * width**3 * _times_a_second(train_a_layer, 1.0)
        return flops, 2 * vector.nbytes * _times_a_second(vector.neg_, 0.2)

    with ThreadPoolExecutor(cores) as threads:
        flops, memory = map(statistics.fmean, zip(*threads.map(measure, range(cores)), strict=True))
    torch.set_num_threads(before)
    return flops, memory


def _times_a_second(work: Callable[[], Any], seconds: float) -> float:
    work()
    count, start = 0, time.perf_counter()
    while (taken := time.perf_counter() - start) < seconds:
        work()
        count += 1
    return count / taken


# torch 2.13 makes this public.
_set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
