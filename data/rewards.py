"""Rewards for GRPO. Each takes an `Attempt` and its own keys, and gives a number. Imports no torch."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from numbers import Real
from typing import Any

from hydra.utils import get_object

from conf.errors import UserError, invalid_choice
from data.conversation import Message, RowError

_NUMBER = (
    r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,60}|(?=\.\d))(?:\.\d{1,60})?(?:[eE][-+]?\d{1,2})?(?:/\d{1,60})?"
)
_PROSE = re.compile(r"(?:(?<![\\\w])[a-zA-Z]{2,30}\W{1,3}){5}|[\u4e00-\u9fff]{10}")
_DECORATION = re.compile(r"\\(?:left|right|[!,;% ])|\\?\$|%|\^\{?\\circ\}?|\s")


@dataclass(frozen=True)
class Attempt:
    text: str  # without the stop token
    tokens: int
    is_finished: bool  # False: task.max_new_tokens cut it
    messages: list[Message]  # the prompt
    columns: dict[str, Any]  # of its row, in lower case. Numbers come as they were spelt

    @property
    def answer(self) -> str:
        return str(self.columns["answer"])


def math_answer(attempt: Attempt) -> float:
    """The last \\boxed{...}, or else the number after ####, or else the last number."""
    text, answer = (re.sub(r"[-\u2212](\\?\$)?", "-", part) for part in (attempt.text, attempt.answer))
    given = _final_value(text.rpartition("</think>")[2])
    return float(given is not None and _canonical(given) == _canonical(_marked_value(answer) or answer))


def exact_match(attempt: Attempt) -> float:
    return float(attempt.text.strip() == attempt.answer.strip())


def has_format(attempt: Attempt, pattern: str = r"(<think>)?(?:(?!</?think>).)*</think>\s*\S.*") -> float:
    """By default reasoning, then an answer. The prompt may hold the opening tag."""
    return float(re.fullmatch(pattern, attempt.text.strip(), re.DOTALL) is not None)


def length(attempt: Attempt, target: int) -> float:
    """1 up to `target` tokens, falling to 0 at twice that."""
    if target <= 0:
        raise ValueError("its target must be above 0")
    return min(max(2 - attempt.tokens / target, 0), 1)


_BUILT_IN: dict[str, Any] = {"math": math_answer, "exact": exact_match, "format": has_format, "length": length}


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    function: Callable[[Attempt], Any]
    compares_with: Any  # the built-in function, if it needs a row's answer

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "Reward":
        keys = dict(entry)
        target, name, weight = keys.pop("_target_", None), keys.pop("name", None), keys.pop("weight", 1)
        if target is None and str(name) not in _BUILT_IN:
            raise UserError(f"{invalid_choice('task.rewards', name, _BUILT_IN)} Your own needs a _target_.")
        try:
            function = get_object(target) if target else _BUILT_IN[name]
            inspect.signature(function).bind(None, **keys)
            if not isinstance(weight, Real) or not math.isfinite(weight):
                raise TypeError("its weight must be a number")
            if not target:
                function(Attempt("", 1, True, [], {"answer": ""}), **keys)
        except (ImportError, TypeError, ValueError, ArithmeticError, re.error) as error:
            advice = "Check its keys" + ", and that its folder is on PYTHONPATH" * bool(target)
            raise UserError(
                f"task.rewards: {target or name} cannot be used ({error.__cause__ or error}). {advice}."
            ) from None
        name = str(name or target.rpartition(".")[2])
        return cls(
            name, float(weight), partial(function, **keys), function if function in (math_answer, exact_match) else None
        )

    def check_answer(self, answer: Any, is_too_long: Callable[[str], bool]) -> None:
        """A reward that can never be earned would waste the run without a word."""
        advice = "Name the column of the bare answer: data.columns.answer=NAME."
        if self.compares_with and answer is None:
            raise RowError(f'it has no "answer" for the reward {self.name} to compare with. {advice}')
        if self.compares_with is math_answer and not _marked_value(str(answer)) and _PROSE.search(str(answer)):
            raise RowError(
                f"its answer is prose with no \\boxed{{}} or ####, which the reward math cannot match. {advice}"
            )
        if self.compares_with is exact_match and is_too_long(str(answer).strip()):
            raise RowError(f"its answer is longer than task.max_new_tokens, so no exact match can come. {advice}")

    def __call__(self, attempt: Attempt) -> float:
        try:
            value = self.function(attempt)
        except Exception as error:  # the user's own code
            raise RowError(f"the reward {self.name} raised {error!r}. Mend it, and repeat the command.") from error
        if not isinstance(value, Real) or not math.isfinite(value):
            raise RowError(f"the reward {self.name} gave {value!r}. It must give a finite number.")
        return float(value)


def _marked_value(text: str) -> str | None:
    if "\\boxed{" in text:
        rest, depth = text.rpartition("\\boxed{")[2], 1
        for place, character in enumerate(rest):
            if not (depth := depth + (character == "{") - (character == "}")):
                return rest[:place]
    # A number that does not end its line is a Markdown heading's.
    after = (
        re.match(rf"\s*\$?({_NUMBER})[.% \t\r]*(\n|$)", text.rpartition("####")[2], re.ASCII)
        if "####" in text
        else None
    )
    return after[1] if after else None


def _final_value(text: str) -> str | None:
    numbers = re.findall(_NUMBER, text, re.ASCII)
    return _marked_value(text) or (numbers[-1] if numbers else None)


def _canonical(value: str) -> Fraction | str:
    value = re.sub(
        r"(?<=\d)\s*\\text\{ *[a-zA-Z .]+\}\s*$|^\s*[a-zA-Z]\s*=", "", value
    )  # a unit, or the unknown's name
    value = (
        _DECORATION.sub("", re.sub(r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]*)\}", r"\1", value))
        .replace("{,}", ",")
        .removesuffix(".")
    )
    value = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", value).replace("\\dfrac", "\\frac")
    if not re.fullmatch(_NUMBER, value, re.ASCII):
        return value
    top, _, bottom = value.replace(",", "").partition("/")
    return Fraction(top) / int(bottom or 1) if int(bottom or 1) else value
