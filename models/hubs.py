"""Downloads a model's files from Hugging Face or ModelScope, or finds them in those libraries' caches."""

import functools
from pathlib import Path

from conf.errors import UserError

SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*_baichuan.py", "generation_utils.py", "quantizer.py")
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")  # the second only for want of the first


def find_cached(hub: str, model_id: str, revision: str | None) -> Path | None:
    if hub == "modelscope":
        try:
            folder = _from_modelscope(model_id, revision=revision, local_files_only=True)
        except Exception:  # it says "not in the cache" by many kinds of error
            return None
        return folder if (folder / "config.json").is_file() else None
    from huggingface_hub import try_to_load_from_cache

    def cached(name: str) -> object:
        return try_to_load_from_cache(model_id, name, revision=revision)

    is_whole = any(isinstance(cached(name), str) for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
    return Path(config).parent if is_whole and isinstance(config := cached("config.json"), str) else None


@functools.cache  # a branch may move, and the checks, the plan and a sweep's jobs must see one commit
def download(key: str, hub: str, model_id: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        fetch = _from_modelscope if hub == "modelscope" else snapshot_download
        return Path(fetch(model_id, revision=revision, allow_patterns=[*patterns], ignore_patterns=["*/*"]))
    except ModuleNotFoundError as error:
        raise UserError(f"model.hub={hub} needs a package that is not installed: pip install {error.name}") from None
    except Exception as error:  # the hub client, its HTTP library and the disk each raise their own kinds
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{key}: {model_id} is not a folder, and could not be downloaded ({reason}). Check the name, "
            f"model.hub and your access (HF_TOKEN), or download it elsewhere and set {key} to the folder."
        ) from None


def _from_modelscope(model_id: str, **options: object) -> Path:
    from modelscope import snapshot_download

    return Path(snapshot_download(model_id, **options))
