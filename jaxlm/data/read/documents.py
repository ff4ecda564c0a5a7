"""A source's documents, which can be read any number of times."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxlm.data.read.columns import Columns, Document
from jaxlm.data.read.readers import TABLES, Row, has_separator
from jaxlm.data.read.shards import Shards
from jaxlm.data.read.sources import Source
from jaxlm.data.read.tasks import Generated
from jaxlm.errors import UserError, require
from jaxlm.util import notices

_MOST_COUNTED = 100_000  # rows read beyond a cap, only to say how many it left out


@dataclasses.dataclass(frozen=True)
class Documents:
    """Making them reads nothing."""

    name: str
    signature: Any  # JSON that changes when the documents do
    read: Callable[[], Iterable[Document]]  # empty ones too, so that they can be counted
    source_hash: Callable[[], str]
    is_continuous: Callable[[], bool] = lambda: False  # if so, `read` yields blocks of one text
    vocabulary: str | None = None
    generated: Generated | None = None  # of a task, whose rows need no reading
    shards: Shards | None = None  # token shards, which `read` refuses

    @classmethod
    def of(cls, source: Source, columns: Columns, max_rows: int = 0, cap_key: str = "max_rows") -> "Documents":
        """`cap_key` is where the user sets `max_rows`. Without one, the cap is not reported."""
        if source.shards is not None:
            holds = f"{source.name} holds token shards"
            require(not columns.pairs_only, f"{holds}, and an encoder-decoder needs a table of pairs.")
            require(not columns.has_sides, f"{holds}, and preferences need 'chosen' and 'rejected'.")
        if max_rows and source.first is not None:
            source = source.first(max_rows + 1)  # one more shows whether any are left out

        @functools.cache
        def is_continuous() -> bool:
            return source.blocks is not None and not has_separator(source.blocks())

        def read() -> Iterator[Document]:
            if source.blocks is not None and is_continuous():
                yield from (columns.read(Row(source.name, block)) for block in source.blocks())
                return
            rows = source.rows(columns.wanted)
            yield from columns.read_all(itertools.islice(rows, max_rows or None), source.name)
            if left_out := cap_key and max_rows and _count_rest(source, rows, max_rows):
                notices.remark(f"Left out of {source.name} by {cap_key}={max_rows}: {left_out}")

        names_columns = columns.input or columns.text != "text"
        if source.blocks is not None and names_columns and not columns.pairs_only:
            notices.warn(f"{source.name} is read as plain text, which has no columns. {TABLES}")
        if max_rows and is_continuous():
            outcome = "so it is used whole, whatever the cap on rows"
            notices.warn(f"{source.name} is one continuous text, {outcome}.")
        return cls(
            source.name,
            [source.signature, dataclasses.astuple(columns), max_rows],
            read,
            functools.cache(source.content_hash),
            is_continuous,
            source.vocabulary,
            source.generated and source.generated.first(max_rows),
            source.shards and dataclasses.replace(source.shards, max_documents=max_rows),
        )

    def part(
        self,
        name: str,
        detail: Any,
        read: Callable[[], Iterable[Document]],
        tokens: Callable[[int], range] | None = None,
    ) -> "Documents":
        """Of token shards, `tokens` chooses the part in place of `read`. See `Shards.chosen`."""
        part = dataclasses.replace(self, name=name, signature=[self.signature, detail], read=read)
        if self.shards is None or tokens is None:
            return part
        return dataclasses.replace(part, shards=dataclasses.replace(self.shards, chosen=tokens))


def _count_rest(source: Source, rows: Iterator[Row], used: int) -> str:
    """In words, what a cap has left unread. Empty if it is nothing."""
    if source.size is not None:
        return f"{source.size - used:,} of {source.size:,} rows" if source.size > used else ""
    try:
        count = sum(1 for _ in itertools.islice(rows, _MOST_COUNTED))
    except UserError as error:
        return f"the other rows, which could not all be read ({error})"
    if count and source.first is not None:
        return "the other rows"
    if count == _MOST_COUNTED:
        return f"at least {count:,} rows"
    return f"{count:,} of {used + count:,} rows" if count else ""
