"""The datasets that a dataset_info.json names, as sources of ours."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from conf.errors import UserError, nearest
from conf.settings import default_source_config
from conf.tasks import RowKind
from data.checks import find_sources
from data.conversation import Clip, RowError
from data.parser import Parser
from data.sources.stream import Stream
from recipes.files import read_text
from recipes.job import Job

INFO = "dataset_info.json"
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output", "history": "history"}
_SHARED = {"system": "system", "tools": "tools", "images": "images", "videos": "videos", "kto_tag": "label"}
_PAIR = {"chosen": "chosen", "rejected": "rejected"}
_UNNAMED = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
_TAGS = {"role_tag": "role", "content_tag": "content"}
_ROLES = {
    "user_tag": ("human", "user"),
    "assistant_tag": ("gpt", "assistant", "model", "bot"),
    "observation_tag": ("observation", "tool", "function_response", "tool_response"),
    "function_tag": ("function_call", "tool_call"),
    "system_tag": ("system", "developer"),
}
_MEASURED_ROWS = 50
_KNOWN = {
    "file_name",
    "hf_hub_url",
    "ms_hub_url",
    "om_hub_url",
    "file_sha1",
    "formatting",
    "ranking",
    "subset",
    "split",
}


def use_datasets(job: Job, prefix: str) -> None:
    """`prefix` stands before the tool's keys, which are LLaMA-Factory's."""
    key, most = f"{prefix}dataset", None if _is_megatrons(job) else job[f"{prefix}max_samples"]
    job.set("data.max_rows", most)
    if job.typed.sets("data.path"):
        return
    sources = _sources(job, key, prefix)
    if not sources:
        raise job.error(key, "The job needs data. Name a dataset, or type data.path=FILE")
    shared = {name: value for name, value in sources[0].items() if name != "path"}
    are_alike = all(source == shared | {"path": source["path"]} for source in sources)
    if job[f"{prefix}mix_strategy"] != "concat" and sources[1:]:
        weights = job[f"{prefix}interleave_probs"] or [1] * len(sources)
        if job[f"{prefix}mix_strategy"] != "interleave_over" or len(weights) != len(sources):
            job.refuse(f"{prefix}mix_strategy", "Upslope supports concat, and interleave_over with a share for each")
    elif len(sources) == 1 or (are_alike and not most):
        weights = []
    else:  # weighted by their rows, each has its turn once an epoch
        weights = [_count_rows(job, source, most) for source in sources]
        weights = [] if are_alike and sum(weights) < (most or 0) else weights
    if any(source.get("format") and source["columns"].get("tools", "tools") for source in sources):
        job.differs("Tool definitions and calls use the wording of Upslope's template.")
    if weights:
        job.differs("The datasets are interleaved in a fixed pattern.")
        job.set("data.mixture", [source | {"weight": own} for source, own in zip(sources, weights, strict=False)])
    else:
        paths = [source["path"] for source in sources]
        job.values |= {f"data.{name}": value for name, value in shared.items()}
        job.set("data.path", paths if paths[1:] else paths[0])
    if not job.typed.sets("data.validation_path") and (held := _sources(job, f"{prefix}eval_dataset", prefix)):
        if any(source | {"path": 0, "split": 0} != shared | {"path": 0, "split": 0} for source in held + sources):
            job.refuse(f"{prefix}eval_dataset", "Its form and columns must be those of the training data. Remove it")
        job.values |= {f"data.{name}": value for name, value in shared.items()}
        job.set("data.validation_path", [source["path"] for source in held])
        job.set("data.validation_split", held[0].get("split") or (None if held[0]["path"][0] == "/" else "train"))


def _is_megatrons(job: Job) -> bool:
    """MindSpeed-LLM's other loader, which takes the text of every row."""
    return bool(job["data.data_manager_type"] == "mg")


def _sources(job: Job, key: str, prefix: str) -> list[dict[str, Any]]:
    own = {name.removeprefix(f"{key}."): job[name] for name in job.recipe.entries if name.startswith(f"{key}.")}
    if own:  # MindSpeed-LLM takes the description in place of a name
        nested: dict[str, Any] = {}
        for name, value in own.items():
            section, _, last = name.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[last] = value
        return [_source(job, f"{key}.{next(iter(own))}", "It", nested, Path())]
    if key not in job:
        return []
    if (written := job[key]).lstrip().startswith("{"):
        return [_source(job, key, "It", _parse(written, job.recipe.entries[key].place), Path())]
    names, folder = [name.strip() for name in written.split(",") if name.strip()], job[f"{prefix}dataset_dir"]
    if folder == "ONLINE":
        return [_source(job, key, name, {"hf_hub_url": name}, Path()) for name in names]
    path = job.recipe.locate(f"{folder}/{INFO}")
    if not path.is_file():
        raise job.error(key, f"There is no {path} to look it up in. Fix {prefix}dataset_dir, or type data.path=FILE")
    info = _parse(read_text(path), str(path))
    for name in (name for name in names if name not in info):
        raise job.error(key, f"{path} has no {name}" + (f". The nearest is {nearest(name, info)}" if info else ""))
    return [_source(job, key, f"{name} in {path}", info[name], path.parent) for name in names]


def _parse(text: str, place: str) -> dict[str, Any]:
    try:
        if isinstance(parsed := json.loads(text), dict):
            return parsed
        problem = "it must be one object, in braces"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise UserError(f"{place}: this is not a description of datasets ({problem}). Fix it.")


def _source(job: Job, key: str, name: str, entry: Any, folder: Path) -> dict[str, Any]:
    def refusal(problem: str) -> UserError:
        return job.error(key, f"{name} {problem}. Fix that, or type data.path=FILE")

    sections: list[Any] = (
        [entry.get(section, {}) for section in ("columns", "tags")] if isinstance(entry, dict) else [None]
    )
    if not all(isinstance(section, dict) for section in sections):
        raise refusal("must be an object, and so must its columns and tags")
    flat = {own: value for own, value in entry.items() if own not in ("columns", "tags", "ranking")}
    for own, value in (flat | sections[0] | sections[1]).items():
        if value is not None and own not in {*_KNOWN, *_ALPACA, *_SHARED, *_PAIR, *_ROLES, *_UNNAMED, *_TAGS}:
            raise refusal(f"has {own}, which Upslope does not support")
        if not isinstance(value, str | None) or "${" in str(value):
            raise refusal(f"must have plain text for {own}")
        if own in _ROLES and value and value.lower() not in _ROLES[own]:
            raise refusal(f"has the {own} {value}, and Upslope reads only {', '.join(_ROLES[own])}")
    if not (entry.get("hf_hub_url") or entry.get("file_name")):
        raise refusal("has neither a file_name nor a hf_hub_url")
    if (form := entry.get("formatting", "alpaca")) not in ("alpaca", "sharegpt", "openai"):
        raise refusal(f"has the formatting {form}, which Upslope does not support")
    source = {"path": entry.get("hf_hub_url") or str(job.recipe.locate(str(folder / entry["file_name"])).absolute())}
    source |= {own: entry[own] for own in ("subset", "split") if entry.get("hf_hub_url") and entry.get(own)}
    named = sections[0] if "columns" in entry else _UNNAMED
    if job.final("task") == "pretrain":
        if "columns" not in entry and _is_megatrons(job):
            return source
        if named.get("query") or not named.get("prompt"):
            raise refusal("must name one column of text for pretraining, as columns.prompt")
        return source | {"columns": _renamed({"text": named["prompt"]})}
    ours = _SHARED | (_ALPACA if form == "alpaca" else {"messages": "conversations"})
    ours |= _PAIR if entry.get("ranking") else {}
    # The tool reads no column that is not named, and Upslope would.
    columns = {column: named.get(theirs) for theirs, column in ours.items()} | dict.fromkeys(("context", "choices"))
    columns |= {column: sections[1][tag] for tag, column in _TAGS.items() if sections[1].get(tag)}
    return source | {"format": "alpaca" if form == "alpaca" else "sharegpt", "columns": _renamed(columns)}


def _renamed(columns: dict[str, Any]) -> dict[str, Any]:
    """A label is only read where it is named."""
    return {ours: theirs for ours, theirs in columns.items() if theirs != ours or ours == "label"}


def video_sources(job: Job) -> list[dict[str, Any]]:
    """The translated sources that name a column of videos."""
    own = {key.removeprefix("data."): value for key, value in job.values.items() if key.startswith("data.")}
    sources = own.get("mixture") or [own]
    return [source for source in sources if source.get("format") and source["columns"].get("videos", "videos")]


def measure_clips(job: Job) -> list[Clip]:
    """Those in the first rows of each local file with videos."""
    clips: list[Clip] = []
    for source in video_sources(job):
        paths = source["path"] if isinstance(source["path"], list) else [source["path"]]
        for path in (path for path in paths if Path(path).is_absolute() and Path(path).exists()):
            root = job.final("data.image_root")
            keys = {"columns": source["columns"], "image_root": root and Path(root).absolute()}
            rows = _open_rows(job, {"path": path}, _MEASURED_ROWS, **keys)
            for record in rows.records():
                with suppress(RowError):  # the check of the data reports it
                    pictures = rows.parser.with_pictures(record, rows.parser.parse(record)).pictures
                    clips += [picture for picture in pictures if isinstance(picture, Clip)]
    return clips


def _count_rows(job: Job, source: dict[str, Any], most: int | None) -> int:
    return max(sum(1 for _ in _open_rows(job, source, most).records()), 1)


def _open_rows(job: Job, source: dict[str, Any], most: int | None, **reading: Any) -> Stream:
    path = Path(source["path"]) if Path(source["path"]).is_absolute() else source["path"]
    keys = {"path": path, "subset": source.get("subset"), "split": source.get("split"), "max_rows": most}
    data = job.site.data.model_copy(update=keys)
    (found,) = find_sources(data, fetch=True, offline=job.final("dry_run") is True)
    kinds: dict[str, RowKind] = {"dpo": "pair", "reward": "pair", "kto": "unpaired"}
    kind = kinds.get(job.final("task"), "chat")
    return Stream(
        found.name, found.paths, Parser(default_source_config().model_copy(update=keys | reading), kind, True)
    )
