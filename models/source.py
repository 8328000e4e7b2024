"""Resolves `model.path` to files on this machine, once, before any rank starts. Imports no torch."""

import functools
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from conf.errors import UserError
from conf.schema import Model
from models.families import Family, family_of

_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    base_config: dict[str, Any]  # config.json as its author wrote it
    overrides: dict[str, Any]
    folder: Path | None  # None: the config is a preset's
    tokenizer_folder: Path | None  # None: the built-in tokenizer stands in
    revision: str | None  # the commit, for a hub id
    tokenizer_revision: str | None

    @property
    def config(self) -> dict[str, Any]:
        return merge(self.base_config, self.overrides)

    @property
    def family(self) -> Family:
        return family_of(self.config)


def merge(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    nested = {key for key, value in overrides.items() if isinstance(value, dict) and isinstance(base.get(key), dict)}
    return base | {key: merge(base[key], value) if key in nested else value for key, value in overrides.items()}


def find_source(model: Model, offline: bool) -> Source:
    """Find the config and the tokenizer. `offline` prefers a preset's architecture to any download."""
    if model.path is None:
        if model.pretrained or model.revision or model.architecture is None:
            key = "model.revision" if model.revision else "model.pretrained=true"
            raise UserError(f"{key} needs model.path. Set it to a hub id or a folder.")
        folder = None
    else:
        has_preset = model.architecture is not None and model.name != "demo"
        from_scratch = not model.pretrained and model.tokenizer_path is not None
        folder = _locate("model.path", model.path, model.revision, optional=has_preset and (offline or from_scratch))
    tokenizer_folder = folder
    if model.tokenizer_path is not None:
        tokenizer_folder = _locate("model.tokenizer_path", model.tokenizer_path, None, optional=False)
    config = _read_config(folder) if folder else model.architecture or {}
    revisions = _commit(model.path, folder), _commit(model.tokenizer_path or model.path, tokenizer_folder)
    return Source(config, model.config, folder, tokenizer_folder, *revisions)


def fetch_weights(model: Model, source: Source) -> Source:
    """Download a hub model's weights, at the commit that its config came from."""
    if source.revision is None or model.path is None:
        return source
    return replace(source, folder=_download("model.path", model.path, source.revision, ("model*.safetensors",)))


def _commit(path: str | None, folder: Path | None) -> str | None:
    return folder.name if path and folder and not Path(path).expanduser().is_dir() else None


def _locate(key: str, path: str, revision: str | None, optional: bool) -> Path | None:
    folder = Path(path).expanduser()
    if folder.is_dir():
        if revision:
            raise UserError(f"model.revision applies to a hub id, but {path} is a folder. Remove model.revision.")
        return folder.absolute()
    if folder.exists():
        raise UserError(f"{key}: {path} is a file. Name the folder that holds config.json and the tokenizer.")
    if not _HUB_ID.fullmatch(path):
        raise UserError(f"{key}: there is no folder {path}, and it is not a hub id such as Qwen/Qwen3-8B.")
    return _cached(path, revision) if optional else _download(key, path, revision, _SMALL_FILES)


def _cached(hub_id: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    files = [try_to_load_from_cache(hub_id, name, revision=revision) for name in ("config.json", "tokenizer.json")]
    return Path(str(files[0])).parent if all(isinstance(file, str) for file in files) else None


@functools.cache  # a branch may move, and the checks, the plan and a sweep's jobs must see one commit
def _download(key: str, hub_id: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=[*patterns], ignore_patterns=["*/*"]))
    except Exception as error:  # the hub client, its HTTP library and the disk each raise their own kinds
        raise UserError(
            f"{key}: {hub_id} is not a folder, and could not be downloaded ({str(error).strip().splitlines()[0]}). "
            f"Check the name and your access (HF_TOKEN), or download it elsewhere and set {key} to the folder."
        ) from None


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"model.path: {folder} has no config.json. Name a Hugging Face model's folder.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"model.path: {path} is not valid JSON ({error}). Mend it, or download it again.") from None
    if not isinstance(config, dict):
        raise UserError(f"model.path: {path} must hold one JSON object. Mend it, or download it again.")
    return config
