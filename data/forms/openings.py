"""The turns that a row's main column holds. A row may add an answer, or two, in columns of their own."""

from typing import Any

from conf.schema import Reading
from data.conversation import Message, RowError
from data.forms.fields import Row, listed, text
from data.forms.moss import read_moss
from data.forms.turns import check_count, read_turns, say

QUESTIONS = ("prompt", "question", "problem", "query")
_MAIN_COLUMNS = {
    "openai": ("messages",),
    "sharegpt": ("conversations",),
    "moss": ("chat",),
    "alpaca": ("instruction",),
    "prompt": QUESTIONS,
}
_ALIASES = {
    "llava": "sharegpt",
    "sharegpt4v": "sharegpt",
    "SharegptStyleInstructionHandler": "sharegpt",
    "AlpacaStyleInstructionHandler": "alpaca",
    "GeneralInstructionHandler": "alpaca",
    "MOSSInstructionHandler": "moss",
}


def main_column(row: Row, keys: Reading) -> str | None:
    """What a user has mapped comes first."""
    if named := _MAIN_COLUMNS.get(_ALIASES.get(keys.format, keys.format)):
        if (column := next((column for column in named if column in row), None)) is None:
            raise RowError(
                f'data.format={keys.format} needs the key "{named[0]}", but the keys are {list(row)[:12]}. '
                f"data.columns.{named[0]}=NAME reads it from another."
            )
        return column
    present = [column for columns in _MAIN_COLUMNS.values() for column in columns if column in row]
    present = present or ["input"] * ("input" in row)
    mapped = [column for column in present if column in keys.columns]
    if not mapped and len(present) > 1 and {*present[:2]} <= {*QUESTIONS} and row[present[0]] != row[present[1]]:
        raise RowError(f"it has both {present[0]} and {present[1]}. Choose one: data.columns.prompt={present[1]}.")
    return next(iter(mapped + present), None)


def read_opening(row: Row, column: str | None, keys: Reading) -> list[Message]:
    if column is None:
        return []
    if column == "chat":
        return read_moss(row, with_tools=keys.format != "MOSSInstructionHandler")
    if column in ("messages", "conversations") or isinstance(row[column], list):
        return read_turns(listed(row, column), column, keys.columns)
    history = listed(row, "history")
    check_count(2 * len(history) + 2)
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise RowError('"history" must be a list of [question, answer] pairs.')
    earlier = [say(role, said) for pair in history for role, said in zip(("user", "assistant"), pair, strict=True)]
    pieces = [text(row[key]) for key in dict.fromkeys([column, "input"]) if row.get(key, "") != ""]
    return [*earlier, say("user", "\n".join(pieces))]


def read_answer(value: Any, column: str, keys: Reading) -> list[Message]:
    """A string, one turn, or a list of turns."""
    turns = value if isinstance(value, list) else [value]
    if turns and all(isinstance(turn, dict) and {"role", "from"} & set(map(str.lower, turn)) for turn in turns):
        return read_turns(turns, column, keys.columns)
    return [say("assistant", value)]


def with_system(messages: list[Message], row: Row) -> list[Message]:
    """A leading system turn beats the column."""
    system = row.get("system") or row.get("meta_instruction")
    if not system or (messages and messages[0]["role"] == "system"):
        return messages
    return read_turns([{"role": "system", "content": system}], "system", {}) + messages
