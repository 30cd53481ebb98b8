"""A table's header, which turns lists of cells into rows."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from outlast.jobs.readers.row import Row, plain_name

HEADER_LINES = 30  # a title, notes and blank lines may come first


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str = ""
    spaced: bool = False  # a space follows each delimiter

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)

    def named(self, wanted: Iterable[str]) -> set[str]:
        return set(map(plain_name, wanted)).intersection(map(plain_name, self.names))

    def rows(self, place: str, cells: list[str]) -> Iterator[Row]:
        """Yields the cells as a row, unless they are blank or repeat the header, as in concatenated files."""
        names, problem = self.names, None
        if not any(map(str.strip, cells)) or (len(cells) > 1 and cells == names):
            return
        pairs = enumerate(itertools.zip_longest(names, cells, fillvalue=""), 1)
        columns = {name if name.strip() else f"column {at}": cell for at, (name, cell) in pairs if name.strip() or cell}
        if any(map(str.strip, cells[len(names) :])):
            problem = (
                f"The row has {len(cells)} cells and the header {len(names)}: quote a cell that holds the delimiter."
            )
        yield Row(place, columns, sum(map(len, cells)), problem)


def problem_with(candidates: Sequence[Header], wanted: Sequence[str]) -> str | None:
    """Says why the first candidate cannot be the header, if so. Candidates are the lines that name a prompt column."""
    first, *others = candidates
    for other in others if first.width == 1 else ():
        # A list in a sentence has spaces, and may well hold a word such as "query".
        if other.width > 1 and (not other.spaced or other.named(wanted) & first.named(wanted)):
            return f"could have its header at line {first.line} or at line {other.line}: remove the title"
    repeated = [name for name, times in Counter(first.names).items() if times > 1 and name.strip()]
    return f"has two columns named {repeated[0]!r}: rename one" if repeated else None
