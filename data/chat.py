"""Renders a conversation with the model's own template, and finds the tokens that the loss covers.

Publishers' templates do not mark answers, and a short chat need not be a prefix of a longer one. So each
answer is found by rendering the whole chat again with that answer replaced, and seeing what changed.
"""

import re
from collections.abc import Iterable
from os.path import commonprefix
from typing import Any

import numpy as np
from jinja2 import TemplateError

from conf.errors import UserError
from data.conversation import MARK, Message, RowError

_STAND_IN = f"{MARK}answer{MARK}"
# Llama 3.2's template would write today's date, and tokens must not change at midnight. This is Llama 3.1's default.
_TEMPLATE_DATE = "26 Jul 2024"


class ChatTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._control_ids = {index for index, token in added.items() if token.special}
        self._control = re.compile(_any_of(added[index].content for index in self._control_ids))
        self._turn_end = re.compile(
            rf"\s*(?:{_any_of(token.content for token in added.values() if token.content.strip())})"
        )
        turns = [("user", "a"), ("assistant", _STAND_IN), ("user", "b"), ("assistant", "c")]
        plain = [{"role": role, "content": content} for role, content in turns]
        try:
            # Some vision templates read only lists of parts, and render a string as nothing.
            self._needs_parts = False
            self._needs_parts = _STAND_IN not in self._render(plain)
            probe = self._render(plain)
        except RowError as error:
            raise UserError(f"Even for a plain chat, {error} Set model.tokenizer_path to another one.") from None
        match = self._turn_end.match(probe.partition(_STAND_IN)[2])
        self._closer = match[0] if match else tokenizer.eos_token or ""

    def encode(self, messages: list[Message]) -> tuple[np.ndarray, np.ndarray]:
        """The token ids, and for each whether it is part of an answer or ends one."""
        messages = [message | {"content": self._defuse(message["content"])} for message in messages]
        text = self._render(messages)
        spans = [
            self._answer(messages, turn, text) for turn, item in enumerate(messages) if item["role"] == "assistant"
        ]
        if messages[-1]["role"] == "assistant" and not self._turn_end.match(text, spans[-1][1]):
            # Some templates leave it to the next turn's tag to close an answer. The model must still learn to stop.
            text = text[: spans[-1][1]] + self._closer
        covered = np.zeros(len(text), dtype=bool)
        for start, end in spans:
            closer = self._turn_end.match(text, end)
            covered[start : closer.end() if closer else end] = True
        if MARK in text:
            return self._tokenize_defused(text, covered)
        ids, labelled, _ = self._tokenize(text, covered)
        return ids, labelled

    def shortens_an_answer(self, messages: list[Message]) -> bool:
        """Whether the template leaves out more of an answer than white space."""
        text = "".join(self._render(messages).split())
        return any("".join(turn["content"].split()) not in text for turn in messages if turn["role"] == "assistant")

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        if self._needs_parts:
            messages = [message | {"content": _as_parts(message["content"])} for message in messages]
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=prompt, date_string=_TEMPLATE_DATE
                )
            )
        except (TemplateError, TypeError) as error:
            raise RowError(f"the model's chat template fails: {error}.") from None

    def _answer(self, messages: list[Message], turn: int, text: str) -> tuple[int, int]:
        replaced = [*messages[:turn], messages[turn] | {"content": _STAND_IN}, *messages[turn + 1 :]]
        before, found, after = self._render(replaced).partition(_STAND_IN)
        if not found or not text.endswith(after):
            raise RowError(f"the model's chat template leaves out turn {turn + 1}. Check the order of the roles.")
        end = len(text) - len(after)
        content = messages[turn]["content"]
        for written in (content, content.lstrip("\n"), content.strip()):
            if len(before) + len(written) == end and text.endswith(written, 0, end):
                return self._start_of_spaces(messages[:turn], before), end
        # The template rewrote the answer, as Qwen3's does with reasoning. It starts where generation would.
        start = len(commonprefix([before, text[:end]]))  # noqa: RUF071 (text, not paths)
        prompt = self._render(messages[:turn], prompt=True) if turn else before
        return (min(start, len(prompt)) if text.startswith(prompt) else start), end

    def _start_of_spaces(self, earlier: list[Message], before: str) -> int:
        """A prompt that ends on "Assistant:" leaves the space to the model. Before a digit, that is a token."""
        bare = before.rstrip(" ")
        return len(bare if bare != before and earlier and self._render(earlier, prompt=True) == bare else before)

    def _defuse(self, content: Any) -> Any:
        """Break up the spelling of each control token in a user's text, so that it forges no turn."""
        if isinstance(content, str):
            return self._control.sub(lambda match: match[0][0] + MARK + match[0][1:], content)
        return [part | {"text": self._defuse(part["text"])} if "text" in part else part for part in content]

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
        for control in [*np.flatnonzero(np.isin(ids, list(self._control_ids))), len(ids)]:
            start = offsets[first - 1, 1] if first else 0
            end = offsets[control, 0] if control < len(ids) else len(text)
            if MARK in (stretch := text[start:end]):
                kept = np.array([character != MARK for character in stretch])
                pieces.append(self._tokenize(stretch.replace(MARK, ""), covered[start:end][kept], as_text=True)[:2])
                first = control
            pieces.append((ids[first : control + 1], labelled[first : control + 1]))
            first = control + 1
        return np.concatenate([piece[0] for piece in pieces]), np.concatenate([piece[1] for piece in pieces])


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"
