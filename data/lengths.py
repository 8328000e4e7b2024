"""How long a job's rows are, for the plan's model of time."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from data.conversation import Conversation, Picture
from data.samples import RowSize

BYTES_A_TOKEN = 4  # of UTF-8, in English and in Chinese alike
_TOKENS_A_TURN = 5  # that a template adds
_MIXED_ROWS = 200


@dataclass(frozen=True)
class Lengths:
    """Of rows from all over the data. A row's sequences count together."""

    tokens: tuple[int, ...]  # in rising order
    attended: float  # the length of the sequence that a token lies in, on average
    label_share: float
    image_share: float
    most_image_share: float  # in one row
    is_guess: bool = False  # made without the tokenizer
    repeated: tuple[float, float] = (0, 0)  # the share that repeats a prefix: of a pack's first row, and of the others

    @classmethod
    def of(cls, by_source: Sequence[Sequence[RowSize]], weights: Sequence[float], is_guess: bool) -> Self | None:
        """None, if no row has a label."""
        sizes: list[RowSize] = []
        for own, weight in zip(by_source, weights, strict=True):
            if own := [size for size in own if size.labels]:
                count = max(round(_MIXED_ROWS * weight / sum(weights)), 1) if len(weights) > 1 else len(own)
                sizes += [own[number * len(own) // count] for number in range(count)]
        if not (total := sum(size.tokens for size in sizes)):
            return None
        return cls(
            tokens=tuple(sorted(size.tokens for size in sizes)),
            attended=sum(length**2 for size in sizes for length in size.lengths) / total,
            label_share=sum(size.labels for size in sizes) / total,
            image_share=sum(size.image_tokens for size in sizes) / total,
            most_image_share=max(size.image_tokens / size.tokens for own in by_source for size in own if size.tokens),
            is_guess=is_guess,
        )

    @property
    def mean(self) -> float:
        return statistics.fmean(self.tokens)

    def repeated_share(self, tokens: float) -> float:
        """Of a pack of so many tokens: what repeats a prefix."""
        first, others = self.repeated
        return others + (first - others) * min(self.mean / tokens, 1)

    def longest_of(self, rows: float) -> int:
        """What the longest of so many rows is expected to be."""
        return self.tokens[int(len(self.tokens) * rows / (rows + 1))]


def guess_size(row: Conversation, image_tokens: Callable[[Picture], int], limit: int | None, room: int) -> RowSize:
    """From its text's bytes. `room` is for a completion."""
    lengths, labels, images = [], 0, 0
    for side in filter(None, (row, row.rejected)):
        parts = [(_count(turn) + _TOKENS_A_TURN, turn["role"] == "assistant") for turn in side.messages]
        parts += [(_count(text), is_trained) for text, is_trained in side.segments]
        parts += [(_count(side.passage.text), True)] if side.passage else []
        parts += [(len(side.tokens.ids), True)] if side.tokens else []
        own = sum(map(image_tokens, side.pictures))
        whole = own + _count(side.tools) + sum(count for count, _ in parts) + room
        lengths.append(length := min(whole, limit or whole))
        trained = room or sum(count for count, is_trained in parts if is_trained)
        labels, images = labels + max(trained - (whole - length), 0), images + min(own, length)
    return RowSize(None, tuple(lengths), labels, images, sum(lengths))


def _count(value: object) -> int:
    if isinstance(value, dict):
        return sum(_count(own) for key, own in value.items() if key not in ("role", "type"))
    if isinstance(value, list):
        return sum(map(_count, value))
    return -(-len(str(value).encode(errors="replace")) // BYTES_A_TOKEN)
