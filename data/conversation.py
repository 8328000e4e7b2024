"""The one form that every row takes, whatever form it had in the user's file."""

from dataclasses import dataclass
from typing import Any, NamedTuple

# A Unicode noncharacter, which the standard sets aside for a program's own use. Rows may not contain it.
MARK = "\ufdd0"

# A chat template's message: a role, and a content that is a string or, with images, a list of parts.
Message = dict[str, Any]


class RowError(Exception):
    """Something is wrong with one row. The caller knows which, and adds that."""


class Picture(NamedTuple):
    source: str  # a file's path or a data URI
    height: int
    width: int

    @property
    def name(self) -> str:
        return self.source if self.source.startswith("data:") else self.source.rpartition("/")[2]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    pictures: list[Picture]
