"""From a conversation to the tokens of one training sequence, within the length limit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from data.chat import ChatTokenizer
from data.conversation import Conversation, Picture, RowError
from data.images import ImageEncoder


@dataclass(frozen=True)
class Sample:
    ids: np.ndarray
    labelled: np.ndarray  # for each token, whether the loss covers its prediction
    pictures: list[tuple[int, Picture]]  # each after the index of its first token
    is_image: np.ndarray  # for each token, whether an image feature takes its place
    uncut_length: int


@dataclass(frozen=True)
class RowSize:
    """What all ranks know of a row. Its samples stay together in one micro-batch."""

    row: int
    lengths: tuple[int, ...]
    labels: int
    image_tokens: int
    uncut_tokens: int

    @classmethod
    def of(cls, row: int, samples: Sequence[Sample]) -> "RowSize":
        return cls(
            row,
            lengths=tuple(len(sample.ids) for sample in samples),
            labels=sum(int(sample.labelled.sum()) for sample in samples),
            image_tokens=sum(int(sample.is_image.sum()) for sample in samples),
            uncut_tokens=sum(sample.uncut_length for sample in samples),
        )

    @property
    def tokens(self) -> int:
        return sum(self.lengths)


@dataclass(frozen=True)
class SampleEncoder:
    chat: ChatTokenizer
    images: ImageEncoder | None
    max_length: int

    def encode(self, conversation: Conversation) -> Sample:
        ids, labelled = self.chat.encode(conversation.messages)
        labelled[:1] = False  # nothing predicts the first token
        pictures: list[tuple[int, Picture]] = []
        is_image = np.zeros(len(ids), dtype=bool)
        if self.images:
            ids, labelled, pictures = _expand_pictures(ids, labelled, conversation.pictures, self.images)
            is_image = ids == self.images.image_token_id
        length = len(ids)
        if length > self.max_length:
            # End on the last label that fits. No label lies inside a picture, so no picture is cut.
            length = int(np.flatnonzero(labelled[: self.max_length]).max(initial=-1)) + 1
        kept = [(start, picture) for start, picture in pictures if start < length]
        return Sample(ids[:length], labelled[:length], kept, is_image[:length], len(ids))


def _expand_pictures(
    ids: np.ndarray, labelled: np.ndarray, pictures: list[Picture], images: ImageEncoder
) -> tuple[np.ndarray, np.ndarray, list[tuple[int, Picture]]]:
    places = np.flatnonzero(ids == images.image_token_id)
    if len(places) != len(pictures):
        raise RowError(
            f"the chat template wrote {len(places)} image token(s) for {len(pictures)} image(s). "
            "Check that model.tokenizer_path belongs to this model."
        )
    expansions = [images.tokens(picture) for picture in pictures]
    widths = np.ones(len(ids), dtype=np.int64)
    widths[places] = [len(tokens) for tokens in expansions]
    starts = (widths.cumsum() - widths)[places].tolist()
    ids, labelled = ids.repeat(widths), labelled.repeat(widths)
    for start, tokens in zip(starts, expansions, strict=True):
        ids[start : start + len(tokens)] = tokens
    return ids, labelled, list(zip(starts, pictures, strict=True))
