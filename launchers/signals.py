"""SIGUSR2 and SIGTERM ask a run to finish its step, save and stop."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGUSR2, signal.SIGTERM)


class StopRequest:
    """Called, it says whether a signal has come."""

    def __init__(self) -> None:
        self._has_come = False

    def __call__(self) -> bool:
        return self._has_come

    def note(self, *_: Any) -> None:
        self._has_come = True


@contextmanager
def handling(numbers: Iterable[int], handler: Any) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


@contextmanager
def listening() -> Iterator[StopRequest]:
    request = StopRequest()
    with handling(STOP_SIGNALS, request.note):
        yield request
