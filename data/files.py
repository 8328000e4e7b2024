"""From `data.path` to files on this machine. Quick, so that a wrong path is among the first things said."""

import glob
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from conf.errors import UserError

_KINDS = {
    "json": (".json", ".jsonl", ".ndjson"),
    "arrow": (".parquet", ".arrow", ".feather"),
    "table": (".csv", ".tsv"),
    "plain": (".txt", ".text", ".md"),
    "tokens": (".idx",),
}
_UNREADABLE = (".zip", ".zst", ".bz2", ".xz", ".7z", ".tar", ".xls", ".xlsx")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice)(\.md|\.txt)?|(dataset_infos?|prepared)\.json|.*\.(jpe?g|png|webp|bmp|gif|tiff?|bin)",
    re.IGNORECASE,
)
_PACKED = re.compile(r"_packed(_(chosen_|rejected_)?(input_ids|labels|attention_mask)_document)?$")
_SPLITS = {"train": ("train", "training"), "validation": ("validation", "valid", "val", "dev", "eval")}
_MOST_BYTES_READ_WHOLE = 2**26
_SAMPLE_BYTES, _SAMPLES = 2**16, 16


@dataclass(frozen=True)
class Files:
    paths: list[Path]  # for Megatron's files, one .idx for each prefix
    left_out: list[Path] = field(default_factory=list)  # of a folder
    has_splits: bool = False


def kind_of(path: Path) -> str | None:
    name = path.name.lower().removesuffix(".gz")
    return next((kind for kind, endings in _KINDS.items() if name.endswith(endings)), None)


def packed_prefix(index: Path) -> str | None:
    """Of MindSpeed's sets of files, which hold one column each."""
    stem = str(index.with_suffix(""))
    return _PACKED.sub("", stem) if _PACKED.search(stem) else None


def find_files(key: str, path: Path, split: str | None, usual_split: str) -> Files:
    if prefix := _find_prefix(path):
        return Files([prefix])
    if path.is_file():
        if path.name.lower().removesuffix(".gz").endswith(_UNREADABLE):
            raise UserError(f"{key}: {path} is an archive or a workbook. Unpack it, or save it as CSV.")
        if path.suffix == ".bin":
            raise UserError(f"{key}: {path} has no {path.with_suffix('.idx').name} beside it. Copy that too.")
        return Files([path])
    if path.is_dir():
        return _in_folder(key, path, split, usual_split)
    files = [_find_prefix(match) or match for match in _glob(key, str(path))]
    if not files:
        found = "matches no file" if re.search(r"[*?]", str(path)) else "does not exist"
        raise UserError(f"{key}: {path} {found}. Name a file, a folder, a glob, a .bin/.idx prefix or a hub id.")
    return Files(list(dict.fromkeys(files)))


def fingerprint(paths: Sequence[Path], whole: bool) -> str:
    """Of the files' contents, wherever they lie. Unless `whole`, of their sizes and evenly spread samples."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(f"{size} bytes".encode())
        with path.open("rb") as file:
            if whole or size <= max(_MOST_BYTES_READ_WHOLE // len(paths), _SAMPLES * _SAMPLE_BYTES):
                digest.update(hashlib.file_digest(file, "sha256").digest())
                continue
            for sample in range(_SAMPLES):
                file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def _find_prefix(path: Path) -> Path | None:
    if path.suffix not in (".bin", ".idx") and path.exists() and not path.is_dir():
        return None
    stem = str(path.with_suffix("") if path.suffix in (".bin", ".idx") else path)
    base = _PACKED.sub("", stem)
    names = [f"{base}_packed_{column}_document" for column in ("input_ids", "chosen_input_ids")]
    names = [*names, stem] if base != stem else [stem, *names, f"{stem}_text_document"]
    return next((Path(f"{name}.idx") for name in names if Path(f"{name}.idx").is_file()), None)


def _in_folder(key: str, folder: Path, split: str | None, usual_split: str) -> Files:
    if (folder / "dataset_dict.json").is_file():
        splits = _saved(key, folder / "dataset_dict.json", "splits")
        name = next((name for name in _spellings(split, usual_split) if name in splits), None)
        if name is None:
            raise UserError(f"{key}: {folder} has no split {split or usual_split}. It has {', '.join(splits)}.")
        return Files(_in_folder(key, folder / name, None, usual_split).paths, has_splits=True)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        shards = [folder / file["filename"] for file in _saved(key, folder / "state.json", "_data_files")]
        return Files(_existing(key, shards))
    found = [path for path in _glob(key, f"{glob.escape(str(folder))}/**") if not _NOT_DATA.fullmatch(path.name)]
    readable = [path for path in found if kind_of(path)]
    # Tokens beat the rows that they were made from, and rows beat the notes beside them.
    chosen = [_find_prefix(path) or path for path in readable if kind_of(path) == "tokens"]
    chosen = chosen or [path for path in readable if kind_of(path) != "plain"] or readable
    of_split = _named(chosen, folder, _spellings(split, usual_split))
    if has_splits := bool(split or _named(chosen, folder, _SPLITS["train"])):
        chosen = of_split
    elif usual_split == "train":
        held = set(_named(chosen, folder, ("test", *_SPLITS["validation"])))
        chosen = [path for path in chosen if path not in held] or chosen
    if not chosen:
        which = f" of the split {split or usual_split}" if readable else ""
        raise UserError(f"{key}: the folder {folder} has no data file{which}. Name the files, as in 'folder/*.jsonl'.")
    kept = dict.fromkeys(chosen)
    left_out = [path for path in found if path not in kept and not packed_prefix(path)]
    return Files(list(kept), left_out, has_splits)


def _glob(key: str, pattern: str) -> list[Path]:
    """Unlike pathlib's, this follows links and skips hidden files."""
    matches = sorted(map(Path, glob.glob(pattern, recursive=True)), key=_natural)  # noqa: PTH207
    return _existing(key, [path for path in matches if not path.is_dir()])


def _existing(key: str, paths: list[Path]) -> list[Path]:
    if missing := next((path for path in paths if not path.exists()), None):
        raise UserError(f"{key}: {missing} is missing, or is a link to nothing. Copy or download it again.")
    return paths


def _named(paths: list[Path], folder: Path, words: Iterable[str]) -> list[Path]:
    pattern = re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, words))})(?![a-z])", re.IGNORECASE)
    return [path for path in paths if pattern.search(str(path.relative_to(folder)))]


def _spellings(split: str | None, usual_split: str) -> tuple[str, ...]:
    return (split,) if split else _SPLITS[usual_split]


def _saved(key: str, path: Path, entry: str) -> list:
    try:
        return list(json.loads(path.read_bytes())[entry])
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{key}: {path} is not as save_to_disk writes it. Save the dataset again.") from None


def _natural(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]
