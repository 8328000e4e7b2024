"""ShareGPT's and OpenAI's lists of turns, with content parts, reasoning, tool calls and tools."""

import json
import re
from typing import Any

from conf.values import Column
from data.conversation import Message, RowError
from data.forms.fields import Row, as_data, fields, refuse_other_media, structure, text
from data.records import BINARY

MAX_TURNS = 1000

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_SHAREGPT_CALL = re.compile(
    r"\s*(?:<think>(?P<reasoning>.*?)</think>)?\s*(?:<tool_call>)?(?P<call>.*?)(?:</tool_call>\s*)?", re.DOTALL
)


def say(role: str, content: Any) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text(content)}]}


def read_turns(entries: list[Any], column: str, names: dict[Column, str | None]) -> list[Message]:
    """`names` may rename a turn's "role" and "content"."""
    check_count(len(entries))
    return [_turn(fields(entry, f'each entry of "{column}"'), names) for entry in entries]


def check_count(turns: int) -> None:
    if turns > MAX_TURNS:
        raise RowError(f"it has {turns:,} turns, and the limit is {MAX_TURNS:,}. Split it.")


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = []
    for entry in _one_or_more(structure(value or [], "tools")):
        tool = as_data(structure(entry, "tools"))
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise RowError('each of "tools" must be an object with a "name", or hold one under "function".')
        tools.append({"type": "function", "function": function})
    return tools


def image_source(value: Any) -> str:
    """A path or a data URI, which a dataset's image column or an OpenAI part wraps in an object."""
    if isinstance(value, dict):
        value = next((value[key] for key in ("bytes", "url", "path") if value.get(key)), None)
    return value if isinstance(value, str) and value.startswith(BINARY) else text(value)


def _turn(turn: Row, names: dict[Column, str | None]) -> Message:
    refuse_other_media(turn)
    role_key, content_key = ("from", "value") if "from" in turn else ("role", "content")
    role_key, content_key = (names.get("role") or role_key).lower(), (names.get("content") or content_key).lower()
    calls = _one_or_more(structure(turn.get("tool_calls") or turn.get("function_call") or [], "tool_calls"))
    if role_key not in turn or not (content_key in turn or calls):
        raise RowError(
            f'a turn needs "{role_key}" and "{content_key}", and one of them is missing or null. '
            "data.columns.role and data.columns.content name other keys."
        )
    spoken, content = text(turn[role_key]).strip().lower(), turn.get(content_key, "")
    if spoken not in _ROLE_OF:
        raise RowError(f'the role "{spoken[:40]}" is not supported. Use one of {", ".join(_ROLE_OF)}.')
    role = _ROLE_OF[spoken]
    reasoning = next((text(turn[key]) for key in ("reasoning_content", "reasoning", "thinking") if turn.get(key)), "")
    if spoken == "function_call":
        if isinstance(content, str) and (match := _SHAREGPT_CALL.fullmatch(content)):
            reasoning, content = (match["reasoning"] or reasoning).strip("\n"), match["call"]
        calls, content = _one_or_more(structure(content, "function_call")), ""
    if role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(as_data(content), ensure_ascii=False)
    parts, thoughts, more_calls = _parts(content)
    message: Message = {"role": role, "content": parts}
    extras = {"reasoning_content": reasoning + thoughts, "tool_calls": [_call(call) for call in calls + more_calls]}
    if any(extras.values()) and role != "assistant":
        raise RowError(f"a turn of the {role} has reasoning or a tool call. Move it to the assistant.")
    if role == "tool":
        extras = {key: text(turn[key]) for key in ("tool_call_id", "name") if key in turn}
    message |= {key: value for key, value in extras.items() if value}
    return message | {"weight": 0} if not _is_trained(turn) and role == "assistant" else message


def _is_trained(turn: Row) -> bool:
    weight = str(turn.get("weight", turn.get("loss_weight", turn.get("loss", "1")))).lower()
    if weight not in ("1", "1.0", "true", "0", "0.0", "false"):
        raise RowError(f"a turn has the weight {weight[:20]}, and weights other than 0 and 1 are not supported.")
    return weight in ("1", "1.0", "true")


def _is_parts(content: Any) -> bool:
    kinds = [part.get("type") if isinstance(part, dict) else None for part in _one_or_more(content)]
    return isinstance(content, list) and bool(kinds) and all(kind in ("text", "image", "image_url") for kind in kinds)


def _parts(content: Any) -> tuple[list[dict[str, str]], str, list[Any]]:
    """The text and image parts, the reasoning, and the tool calls."""
    if not isinstance(content, list):
        return [{"type": "text", "text": text(content)}], "", []
    parts, reasoning, calls = [], "", []
    for entry in content:
        part = fields(entry, "a content part")
        kind = part.get("type")
        if kind == "text":
            parts.append({"type": "text", "text": text(part.get("text", part.get("value")))})
        elif kind in ("image", "image_url"):
            source = next((part[key] for key in ("image_url", "image", "url", "path", "value") if part.get(key)), "")
            parts.append({"type": "image", "source": image_source(source)})
        elif kind in ("reasoning", "thinking"):
            reasoning += text(part.get("value", part.get("text", part.get("thinking"))))
        elif kind == "tool_call":
            calls.append(structure(part.get("value"), "tool_call"))
        else:
            raise RowError(f"a content part must be text, an image, reasoning or a tool call: {str(part)[:60]}")
    return parts, reasoning, calls


def _call(entry: Any) -> dict[str, Any]:
    call = fields(entry, "a tool call")
    function = fields(call.get("function", call), "a tool call's function")
    # A template would put quotes around arguments that are still a string.
    arguments = as_data(structure(function.get("arguments") or function.get("parameters") or {}, "arguments"))
    if "name" not in function or not isinstance(arguments, dict):
        raise RowError('a tool call needs a "name", and "arguments" that are a JSON object.')
    given_id = {"id": text(call["id"])} if "id" in call else {}
    return given_id | {"type": "function", "function": {"name": text(function["name"]), "arguments": arguments}}


def _one_or_more(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
