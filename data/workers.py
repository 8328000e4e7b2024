"""Processes that call one object's methods ahead of time, and give the results in order."""

import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any

import torch

_target: Any = None  # in a worker


class _Daemons(ForkContext):
    """A rank that ends does not wait for its workers."""

    def Process(self, **options: Any) -> ForkProcess:  # type: ignore[override]
        return ForkProcess(daemon=True, **options)


class Workers:
    """With a count of 0, the caller does the work when it needs the result."""

    def __init__(self, target: Any, count: int) -> None:
        self.target, self.count = target, count
        self.pool = ProcessPoolExecutor(count, _Daemons(), _start, (target, os.getpid())) if count else None

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: Any) -> None:
        if self.pool:
            self.pool.shutdown(cancel_futures=True)

    def ahead(self, method: str, jobs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        """A job is something to keep, and the method's argument. The distance ahead is fixed, whatever the timing."""
        if self.pool is None:
            yield from ((kept, getattr(self.target, method)(argument)) for kept, argument in jobs)
            return
        pending: deque[tuple[Any, Future[Any]]] = deque()
        for kept, argument in jobs:
            pending.append((kept, self.pool.submit(_call, method, argument)))
            if len(pending) > self.count:
                kept, future = pending.popleft()
                yield kept, future.result()
        yield from ((kept, future.result()) for kept, future in pending)


class _ByValue:
    """Arrives as its content. torch would otherwise keep a file open for each tensor, and hang at the limit."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self.content),)


def _call(method: str, argument: Any) -> _ByValue:
    return _ByValue(getattr(_target, method)(argument))


def _start(target: Any, parent: int) -> None:
    """Slurm signals every process of a job, and the rank needs its workers to finish the step. Only it ends them."""
    global _target
    _target = target
    torch.set_num_threads(1)
    signals = {signal.SIGTERM, signal.SIGUSR2, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def watch() -> None:
        while os.getppid() == parent and not ((sent := signal.sigtimedwait(signals, 1)) and sent.si_pid == parent):
            pass
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
