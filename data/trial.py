"""Encodes a selection of rows, and warns of what the length limit and the template do to them."""

import itertools
from collections.abc import Iterator
from contextlib import suppress

from conf.errors import UserError
from data.batch import collate
from data.chat import ChatTokenizer
from data.conversation import Conversation, RowError
from data.dataset import Dataset, Loader, Row
from data.prefixes import count_repeated
from data.reasoning import last_round
from data.records import Record
from data.samples import RowSize, Sample, SampleEncoder
from data.sources.prepared import Prepared
from data.template import uses_tools

_PACKED_ROWS = 16


def try_rows(loader: Loader, encoder: SampleEncoder, rows: list[Row]) -> tuple[list[RowSize], list[str]]:
    """The rows' sizes, and the warnings."""
    sizes, name = [loader.measure(row) for row in rows], loader.dataset.name
    bad = [size for size in sizes if size.problem]
    if bad and (len(bad) == len(sizes) or not loader.skips_bad_rows):
        raise loader.error(bad[0].row, bad[0].problem)
    dropped = sum(not size.labels and not size.problem for size in sizes)
    cut = sum(bool(size.labels) and size.tokens < size.uncut_tokens for size in sizes)
    limit, most = f"data.max_length={encoder.max_length}", max(size.uncut_tokens for size in sizes)
    longest = f"The longest has {most:,} tokens."
    if not any(size.labels for size in sizes):
        if encoder.holds(most):
            raise UserError(f"{name}: none of {len(sizes)} rows tried has a token to train on. Check their content.")
        raise UserError(
            f"{name}: {limit} leaves no answer in any of {dropped} rows tried. {longest} Raise data.max_length."
        )
    bare = sum(not size.labels and not size.problem and encoder.holds(size.uncut_tokens) for size in sizes)
    found = [f"{limit} cuts {cut} and drops {dropped - bare}. {longest}"] * bool(cut or dropped - bare)
    found += [f"{bare} have no answer to train on, or one that is marked false, and are left out."] * bool(bare)
    return sizes, [] if loader.windows else [f"Of {len(sizes)} rows tried, {what}" for what in found]


def measure_longest(loader: Loader, rows: list[Row]) -> int:
    """The tokens of the longest good sample."""
    sizes = [loader.measure(row) for row in rows]
    loader.stop_at_bad_rows(sizes)
    return max((length for size in sizes for length in size.lengths), default=0)


def measure_repeats(loader: Loader, rows: list[Row]) -> tuple[float, float]:
    """The share of a row's tokens that repeat a prefix: by itself, and in a pack with another."""

    def count(samples: list[Sample]) -> int:
        return count_repeated(collate(samples, None, True, None))

    tried, weights = [], loader.dataset.weights
    for number, weight in enumerate(weights):
        own = [row for row in rows if row.source == number]
        wanted = min(round(_PACKED_ROWS * weight / sum(weights)), len(own))
        tried += [loader.samples(own[index * len(own) // wanted]) for index in range(wanted)]
    alone = sum(map(count, tried)) / (sum(len(sample.ids) for row in tried for sample in row) or 1)
    added = sum(count(one + other) - count(one) for one, other in itertools.pairwise(tried))
    return alone, max(alone, added / (sum(len(sample.ids) for row in tried[1:] for sample in row) or 1))


def template_warnings(chat: ChatTokenizer, dataset: Dataset, rows: list[Row]) -> list[str]:
    chats = list(_chats(dataset, rows))
    found: dict[str, list[Record]] = {}
    for record, conversation in chats:
        with suppress(RowError):
            for what in _changes(chat, conversation):
                found.setdefault(what, []).append(record)
    return [
        f"In {len(rows)} of {len(chats)} rows tried, first in row {rows[0].row}, {what}" for what, rows in found.items()
    ]


def _chats(dataset: Dataset, rows: list[Row]) -> Iterator[tuple[Record, Conversation]]:
    for number, source in enumerate(dataset.sources):
        records = [dataset.record(row) for row in rows if row.source == number]
        for record in source.first_originals() if isinstance(source, Prepared) else records:
            with suppress(RowError):
                if record.content and (conversation := source.parser.parse(record).conversation).messages:
                    yield record, conversation


def _changes(chat: ChatTokenizer, conversation: Conversation) -> Iterator[str]:
    messages, tools = conversation.messages, conversation.tools
    if (turn := chat.shortened_answer(messages, tools)) is not None:
        advice = " data.split_turns=true trains on each turn as the last." * (turn not in last_round(messages))
        yield (
            "the chat template leaves out part of an earlier answer, such as its reasoning, as it does when the model "
            f"is served. That part is not trained on.{advice}"
        )
    if uses_tools(messages, tools) and chat.answers.calls is None:
        yield "there are tools, which the chat template has no place for. They are written into the turns as text."
    elif tools and (syntax := chat.template.tool_syntax) and not syntax.lists_tools:
        yield "the chat template writes tool calls but no list of the tools. That is written into the system prompt."
    if messages[0]["role"] == "system" and not chat.template.has_system:
        yield "there is a system prompt, which the chat template has no place for. It opens the first question."
