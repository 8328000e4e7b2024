"""Renders messages with a chat template. What the template has no place for is written into the text."""

import json
import re
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from jinja2 import TemplateError

from conf.errors import UserError, nearest
from conf.values import TemplateName
from data.conversation import Message, RowError

MAX_TEMPLATE_BYTES = 2**20
ADVICE = "Set data.template, as in data.template=qwen, or model.tokenizer_path."
Tools = list[dict[str, Any]]

# Some templates would write today's date, and tokens must not change at midnight. This is Llama 3.1's default.
_DAY = datetime(2024, 7, 26)
_SPELT_DAY = "".join(f".replace('%{code}', '{_DAY.strftime('%' + code)}')" for code in "YymdbBaAHIMSp")
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _SPELT_DAY + " }}{% endmacro %}"
_THINKING = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_TOOLS_PREFACE = (
    'You can call these tools. Write each call as <tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>'
)


def read_template(name: str) -> str:
    """A name that Upslope ships, or a file's path."""
    path = Path(__file__).with_name("templates") / f"{name}.jinja" if name in get_args(TemplateName) else Path(name)
    if not path.is_file():
        meant = nearest(path.name, get_args(TemplateName))
        raise UserError(f"data.template: there is no file {path}. Did you mean data.template={meant}?")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(content) <= MAX_TEMPLATE_BYTES:
            return content.decode(json.detect_encoding(content))
    except UnicodeError:
        pass
    raise UserError(
        f"data.template: {path} must be a Jinja template in UTF-8, of {MAX_TEMPLATE_BYTES:,} bytes at most."
    )


def turns(*contents: str) -> list[Message]:
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


class Template:
    def __init__(self, tokenizer: Any, enable_thinking: bool | None) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"The model's tokenizer has no chat template. {ADVICE}")
        self.tokenizer, self.enable_thinking = tokenizer, enable_thinking
        # Some vision templates read only lists of parts, and render a string as nothing.
        self.needs_parts = False
        self.needs_parts = not self.shows(turns("a", "«b»", "c", "d"), "«b»")
        try:
            self.render(turns("a", "b", "c", "d"))
        except RowError as error:
            raise UserError(f"Even for a plain chat, {error} {ADVICE}") from None
        if enable_thinking and not self.reasoning_key and "enable_thinking" not in str(tokenizer.chat_template):
            raise UserError(
                "data.enable_thinking=true has no effect on this chat template, which has no such mode. Remove it."
            )

    def render(self, messages: list[Message], tools: Tools | None = None, prompt: bool = False) -> str:
        if self.needs_parts:
            messages = [message | {"content": _as_parts(message["content"])} for message in messages]
        options: dict[str, Any] = {"date_string": _DAY.strftime("%d %b %Y")}
        if "strftime_now" in (source := self.tokenizer.get_chat_template(tools=tools or None)):
            options["chat_template"] = _FIXED_CLOCK + source
        options |= {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tools or None, tokenize=False, add_generation_prompt=prompt, **options
                )
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise RowError(f"the chat template fails: {error}.") from None

    def shows(self, messages: list[Message], *texts: str, tools: Tools | None = None) -> bool:
        try:
            rendered = self.render(messages, tools)
        except RowError:
            return False
        return all(text in rendered for text in texts)

    @cached_property
    def reasoning_key(self) -> str | None:
        question, answer = turns("a", "b")
        keys = ("reasoning_content", "thinking", "reasoning")
        return next((key for key in keys if self.shows([question, answer | {key: "«c»"}], "«c»")), None)

    @cached_property
    def has_system(self) -> bool:
        return self.shows([{"role": "system", "content": "«a»"}, *turns("b", "c")], "«a»")

    def fit(self, messages: list[Message], tools: Tools, has_tools: bool) -> tuple[list[Message], Tools]:
        """`has_tools` says whether the template's own way with tools is to be used."""
        messages = [self._with_reasoning(turn) if turn["role"] == "assistant" else turn for turn in messages]
        if uses_tools(messages, tools):
            messages, tools = (_with_ids(messages), tools) if has_tools else (_with_tools_as_text(messages, tools), [])
        if messages[0]["role"] == "system" and messages[1:] and messages[1]["role"] == "user" and not self.has_system:
            messages = [_prefixed(messages[1], messages[0]["content"] + "\n\n"), *messages[2:]]
        return messages, tools

    def _with_reasoning(self, message: Message) -> Message:
        """Reasoning comes in think tags or in a key of its own, and a template reads only one of the two."""
        content, reasoning = message["content"], message.get("reasoning_content")
        match = _THINKING.fullmatch(content) if reasoning is None else None
        if reasoning is None and not match:
            return message
        plain = {key: value for key, value in message.items() if key != "reasoning_content"}
        if match:
            if self.enable_thinking is not False and not self.reasoning_key:
                return message
            reasoning, content = match[1].strip("\n"), match[2].lstrip("\n")
        if self.enable_thinking is False:
            return plain | {"content": content}
        if self.reasoning_key:
            return plain | {"content": content, self.reasoning_key: reasoning}
        return plain | {"content": f"<think>\n{reasoning}\n</think>\n\n{content}"}


def uses_tools(messages: list[Message], tools: Tools) -> bool:
    return bool(tools) or any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def _with_ids(messages: list[Message]) -> list[Message]:
    """Some templates pair a result with its call by id or by name. Without ids, results follow the calls' order."""
    linked, count = [], 0
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if "tool_calls" in message:
            waiting = [{"id": f"call{count + n:05}"} | call for n, call in enumerate(message["tool_calls"])]
            message, count = message | {"tool_calls": list(waiting)}, count + len(waiting)
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
            waiting.remove(call)
        linked.append(message)
    return linked


def _with_tools_as_text(messages: list[Message], tools: Tools) -> list[Message]:
    written: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            follows = index and messages[index - 1]["role"] == "tool"
            message = {"role": "user", "content": f"{written.pop()['content']}\n{result}" if follows else result}
        elif "tool_calls" in message:
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
            said = message["content"] if message["content"].endswith("\n") else message["content"] + "\n"
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = (said if message["content"] else "") + "\n".join(calls)
        written.append(message)
    if not tools:
        return written
    listing = "\n".join([_TOOLS_PREFACE, "<tools>", *map(_json, tools), "</tools>"])
    system = written.pop(0)["content"] + "\n\n" if written[0]["role"] == "system" else ""
    return [{"role": "system", "content": system + listing}, *written]


def _prefixed(message: Message, text: str) -> Message:
    content = message["content"]
    return message | {"content": text + content if isinstance(content, str) else _as_parts(text) + content}


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
