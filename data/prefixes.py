"""Finds the tokens that a pack's samples start with in common, such as a system prompt or a pair's question.

In a causal model, such a token has the same state in each sample. So the layers compute it once, and only the
operators that mix tokens see whole samples.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from data.batch import Batch
from ops.device import upload


@dataclass(frozen=True)
class Prefixes:
    distinct: Tensor  # the places, in the pack, of the tokens that are computed
    sources: Tensor  # for each of the pack's tokens, the index among those of the one that stands for it

    def padded(self, count: int) -> "Prefixes":
        """With so many more tokens at the end, none of them shared."""
        more, ends = torch.arange(count, device=self.sources.device), (len(self.sources), len(self.distinct))
        return Prefixes(torch.cat([self.distinct, more + ends[0]]), torch.cat([self.sources, more + ends[1]]))


def on_whole_samples(
    prefixes: Prefixes | None, mix: Callable[..., Tensor], *inputs: Tensor, queries: int = 0
) -> Tensor:
    """`mix(*inputs)`, where the inputs and the result are [1, distinct tokens, ...].

    A shared token's gradient is summed in fp32, but for the first `queries` inputs, where it has one term.
    """
    if prefixes is None:
        return mix(*inputs)
    whole = (
        (tensor if number < queries else tensor.float()).squeeze(0).index_select(0, prefixes.sources).to(tensor.dtype)
        for number, tensor in enumerate(inputs)
    )
    return mix(*(tensor[None] for tensor in whole)).squeeze(0).index_select(0, prefixes.distinct)[None]


def find_originals(batch: Batch) -> np.ndarray:
    """For each token of a pack, the place of the one that it repeats, or its own.

    A prefix ends where a token predicts a label, or is an image's: equal ids may stand for different pictures.
    """
    ids, ends = batch.input_ids[0].numpy(), np.cumsum(batch.sample_lengths)
    starts, originals = ends - batch.sample_lengths, np.arange(len(ids))
    stops = np.sort(np.concatenate([batch.label_places.numpy(), batch.image_places.numpy(), ends - 1]))
    prefixes = [slice(*pair) for pair in zip(starts, stops[stops.searchsorted(starts)], strict=True)]
    # Once they are sorted, no earlier prefix has more in common with one than its neighbour has.
    for earlier, own in itertools.pairwise(sorted(prefixes, key=lambda prefix: ids[prefix].tobytes())):
        most = min(len(ids[earlier]), len(ids[own]))
        common = np.flatnonzero(ids[earlier][:most] != ids[own][:most]).min(initial=most)
        originals[own][:common] = originals[earlier][:common]
    return originals


def count_repeated(batch: Batch, least: float = 0) -> int:
    """None, unless they are at `least` that share of the pack."""
    originals = find_originals(batch)
    repeated = int((originals != np.arange(len(originals))).sum())
    return repeated if repeated >= least * len(originals) else 0


def least_repeated(recompute: str, width: int, on_host: bool) -> float:
    """The share of a pack's tokens that makes up for the copies around attention, in time and in memory.

    A layer keeps attention's output twice, and selective recomputation leaves it little else to save on. On an
    accelerator the copies grow with the model's width, and the products that they spare with its square.
    """
    return max(1 / 4 if recompute == "selective" else 1 / 12, 0 if on_host else min(384 / width, 0.4))


def share_prefixes(batch: Batch, least: float, device: torch.device) -> tuple[Batch, Prefixes | None]:
    """The pack with its distinct tokens alone, if at `least` that share repeats. It keeps the samples' lengths."""
    if len(batch.sample_lengths) == 1:
        return batch, None
    distinct, sources = map(torch.from_numpy, np.unique(find_originals(batch), return_inverse=True))
    if len(sources) - len(distinct) < least * len(sources):
        return batch, None
    own = batch._replace(
        input_ids=batch.input_ids[..., distinct],
        position_ids=batch.position_ids[..., distinct],
        label_places=sources[batch.label_places],
        image_places=sources[batch.image_places],
    )
    return own, Prefixes(upload(distinct, device), upload(sources, device))
