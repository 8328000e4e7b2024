"""How a rank's exception is put to the user."""

import traceback

from conf.errors import RunError, full_disk


def as_run_error(error: Exception, rank: int) -> RunError:
    """Call this while handling `error`. One that Upslope did not foresee keeps its traceback."""
    if isinstance(error, RunError):
        return error
    return full_disk(error) or RunError(
        f"Rank {rank} failed, so all ranks were stopped.\n{traceback.format_exc().rstrip()}"
    )
