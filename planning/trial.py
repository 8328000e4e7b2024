"""Encodes a selection of the rows before launch, to learn what the template and the length limit will do to them."""

from typing import Any

import numpy as np

from conf.errors import UserError
from data.samples import RowSize, SampleEncoder
from data.store import RowStore

_TRIAL_ROWS = 200


def trial_rows(store: RowStore) -> list[int]:
    """Rows from all over the file, and one of each order of roles."""
    spread = np.linspace(0, store.rows - 1, min(store.rows, _TRIAL_ROWS)).round().astype(int).tolist()
    return sorted({*spread, *store.shapes.values()})


def try_rows(task: Any, encoder: SampleEncoder, store: RowStore) -> list[str]:
    """The warnings."""
    sizes, shortened, warnings = [], [], []
    for row in trial_rows(store):
        with store.blame(row):
            sizes.append(RowSize.of(row, task.samples(store[row], encoder)))
            if encoder.chat.shortens_an_answer(store[row].messages):
                shortened.append(row)
    dropped = sum(not size.labels for size in sizes)
    cut = sum(bool(size.labels) and size.tokens < size.uncut_tokens for size in sizes)
    limit = f"data.max_length={encoder.max_length}"
    longest = f"The longest has {max(size.uncut_tokens for size in sizes):,} tokens."
    if dropped == len(sizes):
        raise UserError(
            f"{store.name}: {limit} leaves no answer in any of {dropped} rows tried. {longest} Raise data.max_length."
        )
    if cut or dropped:
        warnings.append(f"Of {len(sizes)} rows tried, {limit} cuts {cut} and drops {dropped}. {longest}")
    if shortened:
        warnings.append(
            f"In {len(shortened)} of {len(sizes)} rows tried, first in row {shortened[0] + 1}, the chat template "
            "leaves out part of an answer, such as its reasoning. That part is not trained on. To keep it, set "
            "model.tokenizer_path to a tokenizer with another template."
        )
    return warnings
