"""Copies the code that a job runs, so that edits made while it waits in the queue do not reach it."""

import shutil
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

_OWN = ("dispatch", "stages", "launchers", "planning", "training", "models", "parallel", "data", "ops", "conf")
_SUFFIXES = (".py", ".yaml", ".so")


def freeze_code(folder: Path, targets: Iterable[str]) -> None:
    """Upslope's own modules, and those of the user's `_target_`s that are not installed packages."""
    installed = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    for name in {*_OWN, *(target.partition(".")[0] for target in targets)}:
        spec = find_spec(name)
        assert spec is not None
        for source in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
            if name in _OWN or not any(source.is_relative_to(place) for place in installed):
                _copy(source, folder / source.name, only_code=name in _OWN)


def _copy(source: Path, destination: Path, only_code: bool) -> None:
    """Users keep data sets and models in folders named like ours, so of those only the code is taken."""
    for path in [source] if source.is_file() else source.rglob("*"):
        is_small = not only_code and path.is_file() and path.stat().st_size < 2**20 and path.suffix != ".pyc"
        if is_small or (path.suffix in _SUFFIXES and path.is_file()):
            copy = destination / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
