"""Turns Alpaca, ShareGPT and OpenAI rows into chat messages and the images that they mention."""

import re
from collections.abc import Callable
from typing import Any

from conf.schema import DataFormat
from data.conversation import MARK, Message, RowError

MAX_TURNS = 1000
MAX_TEXT_CHARACTERS = 4 * 2**20

_IMAGE_TAG = "<image>"
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
_NOT_TEXT = re.compile(f"[{MARK}\ud800-\udfff]")
# Training without these would quietly teach something other than what the row says.
_UNSUPPORTED = ("tools", "tool_calls", "function_call", "reasoning_content", "video", "videos", "audio", "audios")

Row = dict[str, Any]
Turn = tuple[Any, Any]


def parse_row(row: Any, form: DataFormat, vision: bool) -> tuple[list[Message], list[str]]:
    """A row's messages, and the sources of its images in the order of their appearance."""
    row = _fields(row, "a row")
    if form == "auto":
        form = _detect(row)
    column, read = _FORMATS[form]
    if column not in row:
        raise RowError(f'data.format={form} needs the key "{column}", but the keys are {list(row)}.')
    turns = read(row)
    if len(turns) > MAX_TURNS:
        raise RowError(f"it has {len(turns):,} turns, and the limit is {MAX_TURNS:,}. Split it.")
    messages: list[Message] = [{"role": _role(role), "content": _parts(content)} for role, content in turns]
    if row.get("system") and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": _parts(row["system"])})
    _check_turns(messages)
    sources = _place_images(messages, row, vision)
    for message in messages:
        if all(part["type"] == "text" for part in message["content"]):
            # Text models' templates render a list as nothing, or as Python's spelling of it.
            message["content"] = "".join(part["text"] for part in message["content"])
        elif message["role"] != "user":
            raise RowError(f"an image stands in a turn of the {message['role']}. Move it to a turn of the user.")
    return messages, sources


def _alpaca(row: Row) -> list[Turn]:
    turns: list[Turn] = []
    for pair in _list(row, "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise RowError('"history" must be a list of [question, answer] pairs.')
        turns += [("user", pair[0]), ("assistant", pair[1])]
    if row.get("output") is None:
        raise RowError('"output" is missing or null. Give the answer to train on.')
    question = "\n".join(_text(row[key]) for key in ("instruction", "input") if row.get(key) not in (None, ""))
    return [*turns, ("user", question), ("assistant", row["output"])]


def _turns(row: Row, column: str) -> list[Turn]:
    turns = []
    for entry in _list(row, column):
        turn = _fields(entry, f'each entry of "{column}"')
        if any(turn.get(key) not in (None, "1", "1.0", True) for key in ("weight", "loss_weight")):
            raise RowError("weights on single turns are not supported. Remove the weight, or the turn.")
        role, content = ("from", "value") if "from" in turn else ("role", "content")
        if turn.get(role) is None or turn.get(content) is None:
            raise RowError(f'a turn needs "{role}" and "{content}", and one of them is missing or null.')
        turns.append((turn[role], turn[content]))
    return turns


_FORMATS: dict[DataFormat, tuple[str, Callable[[Row], list[Turn]]]] = {
    "openai": ("messages", lambda row: _turns(row, "messages")),
    "sharegpt": ("conversations", lambda row: _turns(row, "conversations")),
    "alpaca": ("instruction", _alpaca),
}


def _detect(row: Row) -> DataFormat:
    for form, (column, _) in _FORMATS.items():
        if row.get(column) is not None:
            return form
    raise RowError(
        f"it has values for {[key for key in row if row[key] is not None][:12]}, but fine-tuning needs a conversation: "
        '"instruction" and "output" (Alpaca), "conversations" (ShareGPT) or "messages" (OpenAI).'
    )


def _fields(value: Any, what: str) -> Row:
    if not isinstance(value, dict):
        raise RowError(f"{what} must be a JSON object, in braces.")
    fields = {key.strip().lower(): item for key, item in value.items()}
    for key in _UNSUPPORTED:
        if fields.get(key) not in (None, "", "[]", []):
            raise RowError(f'"{key}" is not supported. Remove it, or write it into the text of the turns.')
    return fields


def _list(row: Row, key: str) -> list[Any]:
    value = row.get(key) or []
    if not isinstance(value, list):
        raise RowError(f'"{key}" must be a list.')
    return value


def _role(role: Any) -> str:
    if (name := _text(role).strip().lower()) not in _ROLES:
        raise RowError(f'the role "{role[:40]}" is not supported. Use one of {", ".join(_ROLES)}.')
    return _ROLES[name]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise RowError(f"text was expected, but found {str(value)[:40]}. Put it in quotes.")
    if match := _NOT_TEXT.search(value):
        raise RowError(f"U+{ord(match[0]):04X} is not a character. Remove it.")
    return value


def _parts(content: Any) -> list[dict[str, str]]:
    parts = []
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text":
            parts.append({"type": "text", "text": _text(part.get("text"))})
        elif kind in ("image", "image_url"):
            source = next((part[key] for key in ("image_url", "image", "url", "path") if part.get(key)), "")
            parts.append({"type": "image", "source": _text(source.get("url") if isinstance(source, dict) else source)})
        else:
            raise RowError(f'a content part must have the type "text", "image" or "image_url": {str(part)[:60]}')
    return parts


def _check_turns(messages: list[Message]) -> None:
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise RowError("it has no assistant turn to train on. Add one, or remove the row.")
    length = sum(len(part.get("text", "")) for message in messages for part in message["content"])
    if length > MAX_TEXT_CHARACTERS:
        raise RowError(f"it has {length:,} characters of text, and the limit is {MAX_TEXT_CHARACTERS:,}. Split it.")


def _place_images(messages: list[Message], row: Row, vision: bool) -> list[str]:
    """Give each image in the row's own list a part, and take the sources out of the parts."""
    given = row.get("images") or row.get("image") or []
    listed = [_text(source) for source in (given if isinstance(given, list) else [given])]
    # With no image in sight, the tag is plain text to a text model, or in a row that says it has no images.
    if listed or (vision and row.get("images") != []):
        for message in messages:
            message["content"] = [piece for part in message["content"] for piece in _split_at_tags(part)]
    images = [part for message in messages for part in message["content"] if part["type"] == "image"]
    first_user = next((message for message in messages if message["role"] == "user"), None)
    if listed and not images and first_user:
        images = [{"type": "image", "source": ""} for _ in listed]
        first_user["content"][:0] = images
    open_places = sum(not image["source"] for image in images)
    if open_places != len(listed):
        advice = "Give one image a tag." if listed else 'Add "image", or "images": [] if the tag is plain text.'
        raise RowError(f"it has {open_places} {_IMAGE_TAG} tag(s) but {len(listed)} image(s). {advice}")
    if images and not vision:
        raise RowError("it has an image, but the model reads only text. Choose a vision model, or remove the row.")
    remaining = iter(listed)
    return [image.pop("source") or next(remaining) for image in images]


def _split_at_tags(part: dict[str, str]) -> list[dict[str, str]]:
    if part["type"] != "text":
        return [part]
    return [
        {"type": "image", "source": ""} if piece == _IMAGE_TAG else {"type": "text", "text": piece}
        for piece in re.split(f"({_IMAGE_TAG})", part["text"])
        if piece
    ]
