"""Why rows were left out or cut short: how many for each reason, and where the first one is."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from pipeline.ingest.readers.rows import BrokenRow, Span
from pipeline.listing.files import InputFile

Fate = Literal["broken", "skipped", "cut"]
"""A row is `skipped` if it is marked as not to be learned."""

# A reason may quote its row, so there could be as many as there are rows.
_MOST_REASONS = 20
_OTHERS = "other reasons"


@dataclass(frozen=True)
class Reason:
    fate: Fate
    problem: str
    rows: int
    example: str
    """The file and line of the first."""

    @property
    def description(self) -> str:
        return f"{self.example}: {self.problem}."


@dataclass
class Reasons:
    entries: list[dict[str, Any]] = field(default_factory=list)
    """As a receipt stores them, in the order in which they were met."""

    def note(self, fate: Fate, problem: str, span: Span, number: int) -> None:
        if entry := self._entry(fate, problem):
            entry["rows"] += 1
        else:
            self.add([{"fate": fate, "problem": problem, "rows": 1, "span": asdict(span), "number": number}])

    def add(self, entries: list[dict[str, Any]]) -> None:
        for new in entries:
            if entry := self._entry(new["fate"], new["problem"]):
                entry["rows"] += new["rows"]
            else:
                self.entries.append(new | ({"problem": _OTHERS} if self._is_full(new["fate"]) else {}))

    def count(self, fate: Fate) -> int:
        return sum(entry["rows"] for entry in self.entries if entry["fate"] == fate)

    def first(self, fate: Fate) -> BrokenRow | None:
        return next((_row_of(entry) for entry in self.entries if entry["fate"] == fate), None)

    def described(self) -> Iterator[Reason]:
        """This reads the files, to count their lines."""
        for entry in self.entries:
            row = _row_of(entry)
            yield Reason(entry["fate"], row.problem, entry["rows"], row.span.place(row.number))

    def _entry(self, fate: Fate, problem: str) -> dict[str, Any] | None:
        return next((e for e in self.entries if e["fate"] == fate and e["problem"] in (problem, _OTHERS)), None)

    def _is_full(self, fate: Fate) -> bool:
        return sum(entry["fate"] == fate for entry in self.entries) >= _MOST_REASONS


def _row_of(entry: dict[str, Any]) -> BrokenRow:
    span = entry["span"]
    return BrokenRow(Span(InputFile(**span["file"]), span["start"], span["stop"]), entry["number"], entry["problem"])
