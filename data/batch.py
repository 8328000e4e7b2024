"""One micro-batch as tensors. Every index that the model needs is worked out here, on the host."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data.conversation import Picture
from data.images import ImageEncoder
from data.samples import Sample
from ops.device import upload

# Keeps a rank in step with the others. It has no label, so it adds nothing to any gradient.
_FILLER = Sample(np.zeros(2, dtype=np.int64), np.zeros(2, dtype=bool), [], np.zeros(2, dtype=bool), 2)


class Batch(NamedTuple):
    input_ids: Tensor  # [1, tokens] when packed, else [samples, longest]
    position_ids: Tensor
    sample_lengths: list[int]  # of the samples along each row of input_ids
    sample_spans: Tensor  # [samples, 2]: where each starts and ends in the flattened tokens, without its padding
    label_places: Tensor  # indices, into the flattened tokens, of the positions that predict a label
    targets: Tensor
    label_counts: list[int]  # of each sample
    image_places: Tensor  # indices, into the flattened tokens, of the image features
    pixels: dict[str, Tensor] | None  # the tower's inputs, which the model moves to the device itself
    samples: Sequence[Sample] = ()  # none in a filler
    rows: Sequence[Any] = ()  # that they come from
    notes: Mapping[str, Tensor] = {}  # what a task has worked out for its loss
    feature_rows: Tensor | None = None  # for each image place, where the tower gets a repeated picture only once

    @classmethod
    def of_next_tokens(cls, ids: Tensor, positions: Tensor) -> "Batch":
        """A pack of one token for each row that is being generated."""
        places, ones = torch.arange(len(ids)), [1] * len(ids)
        spans = torch.stack([places, places + 1], 1)
        return cls(ids[None], positions, ones, spans, places, places, ones, places[:0], None)

    def noting(self, **notes: Tensor) -> "Batch":
        return self._replace(notes={**self.notes, **notes})

    def sum_by_sample(self, of_labels: Tensor) -> Tensor:
        return torch.stack([part.sum() for part in of_labels.split(self.label_counts)])[: len(self.samples)]

    def to(self, device: torch.device) -> "Batch":
        moved = Batch._make(upload(item, device) if isinstance(item, Tensor) else item for item in self)
        return moved._replace(notes={name: upload(note, device) for name, note in self.notes.items()})


def collate(
    samples: Sequence[Sample],
    images: ImageEncoder | None,
    packed: bool,
    pixels: dict[str, Tensor] | None,
    shares_pictures: bool = False,
) -> Batch:
    """If it `shares_pictures`, the `pixels` are those of `distinct_pictures`."""
    samples = samples or [_FILLER]
    longest = max(len(sample.ids) for sample in samples)
    lengths = [len(sample.ids) if packed else longest for sample in samples]
    shape = (1, -1) if packed else (len(samples), longest)

    def joined(arrays: list[np.ndarray]) -> np.ndarray:
        # Padding follows a sample's last token, where causal attention hides it without a mask.
        return np.concatenate(arrays if packed else [np.pad(array, (0, longest - len(array))) for array in arrays])

    ids = joined([sample.ids for sample in samples])
    labels = np.flatnonzero(joined([sample.labelled for sample in samples]))
    positions = np.concatenate(
        [
            images.positions(length, sample.pictures) if images else np.arange(length)
            for sample, length in zip(samples, lengths, strict=True)
        ],
        axis=-1,
    )
    starts = np.cumsum([0, *lengths[:-1]])
    ends = starts + [0 if sample is _FILLER else len(sample.ids) for sample in samples]
    return Batch(
        input_ids=torch.from_numpy(ids.reshape(shape)),
        position_ids=torch.from_numpy(positions.reshape(*positions.shape[:-1], *shape)),
        sample_lengths=lengths if packed else [longest],
        sample_spans=torch.from_numpy(np.stack([starts, ends], 1)),
        label_places=torch.from_numpy(labels - 1),
        targets=torch.from_numpy(ids[labels]),
        label_counts=[int(sample.labelled.sum()) for sample in samples],
        image_places=torch.from_numpy(np.flatnonzero(joined([sample.is_image for sample in samples]))),
        pixels=pixels,
        samples=[sample for sample in samples if sample is not _FILLER],
        feature_rows=_feature_rows(samples, images) if images and pixels and shares_pictures else None,
    )


def distinct_pictures(samples: Sequence[Sample]) -> list[Picture]:
    return list(dict.fromkeys(picture for sample in samples for _, picture in sample.pictures))


def _feature_rows(samples: Sequence[Sample], images: ImageEncoder) -> Tensor:
    rows, end = {}, 0
    for picture in distinct_pictures(samples):
        rows[picture] = range(end, end := end + int(images.is_feature(images.tokens(picture)).sum()))
    return torch.tensor(
        [row for one in samples for _, picture in one.pictures for row in rows[picture]], dtype=torch.long
    )
