"""One rank's tokens of a micro-batch, under context and sequence parallelism. Their places are found on the host."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from data.batch import Batch
from models.vision.adapter import Places
from parallel.mesh import Mesh


class Share(NamedTuple):
    batch: Batch  # with this CP rank's tokens and labels, and all the samples' lengths
    tokens: range  # among the micro-batch's
    first_label: int
    places: Places  # of image features, among the tokens that this rank holds between the layers
    shape: tuple[int, ...]  # of those tokens


def take_share(batch: Batch, mesh: Mesh) -> Share:
    layout, count = mesh.layout, batch.input_ids.numel()
    if layout.sequence_shards == 1:
        own = batch.to(mesh.device)
        return Share(own, range(count), 0, Places(own.image_places), tuple(batch.input_ids.shape))
    # The rows become one, with a last sample that makes it divide evenly. No label looks at that.
    padding = -count % layout.sequence_shards
    size, part = (count + padding) // layout.cp, (count + padding) // layout.sequence_shards
    start = mesh.cp_rank * size
    held = start + layout.sequence_parallel * mesh.tp_rank * part

    def cut(rows: Tensor) -> Tensor:
        return F.pad(rows.flatten(-2), (0, padding))[..., None, start : start + size]

    labels, features = _within(batch.label_places, start, size), _within(batch.image_places, held, part)
    moved = batch.to(mesh.device)  # first, since only the batch's own tensors are pinned
    own = moved._replace(
        input_ids=cut(moved.input_ids),
        position_ids=cut(moved.position_ids),
        sample_lengths=batch.sample_lengths * len(batch.input_ids) + [padding] * bool(padding),
        label_places=moved.label_places[labels] - start,
        targets=moved.targets[labels],
        image_places=moved.image_places[features] - held,
    )
    places = Places(own.image_places, features, mesh.tp_group if layout.sequence_parallel else None)
    return Share(own, range(start, start + size), labels.start, places, (1, part))


def _within(places: Tensor, start: int, size: int) -> slice:
    return slice(*torch.searchsorted(places, torch.tensor([start, start + size])).tolist())
