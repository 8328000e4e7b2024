"""The process's environment variables. The user's own win over `hardware.env`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def added_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """For one job: its downloads, its look at the devices and its ranks. A sweep's next job starts clean."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def overruled_variables(variables: Mapping[str, str]) -> list[str]:
    return [name for name, value in variables.items() if os.environ.get(name, value) != value]


def is_submitted() -> bool:
    """Whether Submitit has started this process."""
    return "SUBMITIT_EXECUTOR" in os.environ
