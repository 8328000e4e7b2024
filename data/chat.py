"""Renders a conversation with the model's own template, and finds the tokens that the loss covers.

Publishers' templates do not mark answers, and a short chat need not be a prefix of a longer one. So each
answer is found by rendering the whole chat again with that answer replaced, and seeing what changed.
"""

import copy
import re
from collections.abc import Iterable
from functools import cached_property
from os.path import commonprefix
from typing import Any

import numpy as np

from conf.errors import UserError
from data.conversation import MARK, Message, Passage, RowError
from data.template import Template, Tools, turns, uses_tools

_STAND_IN = f"{MARK}answer{MARK}"
_ESCAPED_MARK = ascii(MARK)[1:-1]


class ChatTokenizer:
    def __init__(self, tokenizer: Any, enable_thinking: bool | None = None) -> None:
        self.tokenizer, self.enable_thinking = tokenizer, enable_thinking
        added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip())
        self._turn_end = re.compile(rf"\s*(?:{_any_of(added)})")

    @cached_property
    def template(self) -> Template:
        """Made when it is first needed: plain text needs none."""
        template = Template(self.tokenizer, self.enable_thinking)
        # Not every publisher flags its role tags as special. DeepSeek does not.
        frame = template.render(turns("a", "b", "c", "d"))
        for token in map(copy.copy, self.tokenizer.added_tokens_decoder.values()):
            if not token.special and re.fullmatch(r"<[|｜].+>|\[/?[A-Z_]+\]", token.content) and token.content in frame:
                token.special = True
                self.tokenizer.add_tokens([token], special_tokens=True)
        return template

    @cached_property
    def closer(self) -> str:
        """What ends an answer."""
        match = self._turn_end.match(self.template.render(turns("a", _STAND_IN, "b", "c")).partition(_STAND_IN)[2])
        return match[0] if match else self.tokenizer.eos_token or ""

    @cached_property
    def call_closer(self) -> str | None:
        """What ends a tool call. None where the template does not write tools, calls and results turn by turn."""
        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "d"}}, "required": []}
        tools = [{"type": "function", "function": {"name": "f", "description": "TOOL", "parameters": parameters}}]
        chat: list[Message] = []
        for number in (1, 2):
            call = {"type": "function", "function": {"name": "f", "arguments": {"key": f"CALL{number}"}}}
            chat += [*turns("QUESTION"), {"role": "assistant", "content": "", "tool_calls": [call]}]
            chat += [{"role": "tool", "content": f"RESULT{number}"}, {"role": "assistant", "content": "ANSWER"}]
        chat, _ = self.template.fit(chat, tools, has_tools=True)
        try:
            text = self.template.render(chat, tools)
            spans = [self._answer(chat, tools, turn, text) for turn in range(1, len(chat), 2)]
        except RowError:
            return None
        said = [re.findall(r"CALL\d|ANSWER|RESULT\d|QUESTION", text[start:end]) for start, end in spans]
        is_whole = all(word in text for word in ("TOOL", "RESULT1", "RESULT2"))
        closer = self._turn_end.match(text, spans[0][1])
        return closer[0] if closer and is_whole and said == [["CALL1"], ["ANSWER"], ["CALL2"], ["ANSWER"]] else None

    def encode(self, messages: list[Message], tools: Tools | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The token ids, and for each whether it is part of an answer or ends one."""
        messages, tools = self._fitted(messages, tools or [])
        text = self._render(messages, tools)
        trained = [turn for turn, item in enumerate(messages) if item["role"] == "assistant" and "weight" not in item]
        spans = [self._answer(messages, tools, turn, text) for turn in trained]
        if len(messages) - 1 in trained and not self._turn_end.match(text, spans[-1][1]):
            # Some templates leave it to the next turn's tag to close an answer. The model must still learn to stop.
            text = text[: spans[-1][1]] + (("tool_calls" in messages[-1] and self.call_closer) or self.closer)
        covered = np.zeros(len(text), dtype=bool)
        for start, end in spans:
            closer = self._turn_end.match(text, end)
            covered[start : closer.end() if closer else end] = True
        return self._encode_text(text, covered)

    def encode_prompt(self, messages: list[Message], tools: Tools | None = None) -> np.ndarray:
        text = self._render(*self._fitted(messages, tools or []), prompt=True)
        return self._encode_text(text, np.zeros(len(text), dtype=bool))[0]

    def encode_passage(self, passage: Passage) -> tuple[np.ndarray, np.ndarray]:
        """With the tokenizer's own start token, if it has one, and one end token."""
        end = self.tokenizer.eos_token_id
        if end is None:
            raise UserError("The model's tokenizer has no eos_token to end a text with. Set model.tokenizer_path.")
        if not passage.text.strip():
            return np.zeros(0, dtype=np.int64), np.zeros(0, dtype=bool)
        encoded = self.tokenizer(
            passage.text, split_special_tokens=True, return_offsets_mapping=bool(passage.trained_from), verbose=False
        )
        ids = encoded["input_ids"][:-1] if encoded["input_ids"][-1:] == [end] else encoded["input_ids"]
        labelled = np.ones(len(ids) + passage.is_closed, dtype=bool)
        if passage.trained_from:
            labelled[: len(ids)] = [stop > passage.trained_from for _, stop in encoded["offset_mapping"][: len(ids)]]
        return np.array(ids + [end] * passage.is_closed, dtype=np.int64), labelled

    def shortens_an_answer(self, messages: list[Message], tools: Tools | None = None) -> bool:
        """Whether the template leaves out more of a trained answer than white space."""
        messages, tools = self._fitted(messages, tools or [])
        text = "".join(self._render(messages, tools).split())
        trained = [turn for turn in messages if turn["role"] == "assistant" and "weight" not in turn]
        said = [turn.get(key, "") for turn in trained for key in ("content", self.template.reasoning_key or "")]
        return any("".join(words.split()) not in text for words in said)

    def _encode_text(self, text: str, covered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if MARK in text:
            return self._tokenize_defused(text, covered)
        ids, labelled, _ = self._tokenize(text, covered)
        return ids, labelled

    def _fitted(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        template = self.template  # before `_control`, which it may add to
        messages, tools = self._defuse([messages, tools])
        return template.fit(messages, tools, uses_tools(messages, tools) and self.call_closer is not None)

    def _render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        text = self.template.render(messages, tools, prompt)
        # A template may spell a tool's arguments in ASCII.
        return text.replace(_ESCAPED_MARK, MARK) if _ESCAPED_MARK in text and uses_tools(messages, tools) else text

    def _answer(self, messages: list[Message], tools: Tools, turn: int, text: str) -> tuple[int, int]:
        replaced = [*messages[:turn], {"role": "assistant", "content": _STAND_IN}, *messages[turn + 1 :]]
        before, found, after = self._render(replaced, tools).partition(_STAND_IN)
        if not found or not text.endswith(after):
            raise RowError(f"the chat template leaves out turn {turn + 1}. Check the order of the roles.")
        end = len(text) - len(after)
        is_whole = text.startswith(before, 0, end)
        thinks = self.enable_thinking or self.template.reasoning_key in messages[turn]
        if is_whole and not (thinks and all(later["role"] != "user" for later in messages[turn:])):
            return len(before.removesuffix(self._gap)), end
        # The template puts reasoning before the answer, which then starts where generation would.
        start = len(before if is_whole else commonprefix([before, text[:end]]))  # noqa: RUF071 (text, not paths)
        prompt = self._render(messages[:turn], tools, prompt=True) if turn else before
        return (min(start, len(prompt)) if text.startswith(prompt) else start), end

    @cached_property
    def _gap(self) -> str:
        """A prompt that ends on "Assistant:" leaves the space to the model. Before a digit, that is a token."""
        before = self.template.render(turns("a", _STAND_IN)).partition(_STAND_IN)[0]
        gap = before.removeprefix(self.template.render(turns("a"), prompt=True))
        return gap if gap.isspace() else ""

    @cached_property
    def _control(self) -> tuple[list[int], re.Pattern[str]]:
        special = {
            index: token.content for index, token in self.tokenizer.added_tokens_decoder.items() if token.special
        }
        return list(special), re.compile(_any_of(special.values()))

    def _defuse(self, value: Any) -> Any:
        """Break up the spelling of each control token in a user's text, so that it forges no turn."""
        if isinstance(value, str):
            return self._control[1].sub(lambda match: match[0][0] + MARK + match[0][1:], value)
        if isinstance(value, dict):
            return {self._defuse(key): self._defuse(item) for key, item in value.items()}
        return [self._defuse(item) for item in value] if isinstance(value, list) else value

    def _tokenize(self, text: str, covered: np.ndarray, as_text: bool = False) -> tuple[np.ndarray, ...]:
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, split_special_tokens=as_text, verbose=False
        )
        offsets = np.array(encoded["offset_mapping"], dtype=np.int64).reshape(-1, 2)
        starts = np.minimum(offsets[:, 0], len(text) - 1)
        covered_before = np.concatenate([[0], covered.cumsum()])
        labelled = covered_before[np.maximum(offsets[:, 1], starts + 1)] > covered_before[starts]
        return np.array(encoded["input_ids"], dtype=np.int64), labelled, offsets

    def _tokenize_defused(self, text: str, covered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tokenise again, as plain text, each stretch between the template's control tokens that holds a mark."""
        ids, labelled, offsets = self._tokenize(text, covered)
        pieces, first = [], 0
        for control in [*np.flatnonzero(np.isin(ids, self._control[0])), len(ids)]:
            start = offsets[first - 1, 1] if first else 0
            end = offsets[control, 0] if control < len(ids) else len(text)
            if MARK in (stretch := text[start:end]):
                kept = np.array([character != MARK for character in stretch])
                pieces.append(self._tokenize(stretch.replace(MARK, ""), covered[start:end][kept], as_text=True)[:2])
                first = control
            pieces.append((ids[first : control + 1], labelled[first : control + 1]))
            first = control + 1
        return np.concatenate([piece[0] for piece in pieces]), np.concatenate([piece[1] for piece in pieces])


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"
