"""The list of a log's calls: a summary, a table, and the details of the call under the cursor."""

from collections import Counter
from dataclasses import dataclass, field

from rich.console import Group
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from explorer.formatting import escape_text, format_count
from explorer.recording.follower import LogUpdate
from explorer.recording.summaries import CallSummary, MarkKind
from explorer.views.rendering.lines import Line, fit_height, fit_line, flatten_line, get_page, wrap_text
from explorer.views.rendering.themes import Palette

_MEANING = (
    "Each row is one logged request: its last question, and the tools that the reply called, or else its text. "
    "The list follows the file, and so does a cursor on the last row. Quit an opened call to return here."
)
_MARK_MEANINGS: dict[MarkKind, str] = {
    "malformed": "The arguments are not a JSON object, or the server returned a call as text.",
    "invalid": "The tool is not defined, or the arguments violate its schema.",
    "repeated": "The same tool was called with the same arguments since the question.",
    "failed": "The server returned an error, or the response was cut off.",
    "unreadable": "The line is not a call that can be opened.",
}
_HEADER_HEIGHT = 2
_DETAIL_HEIGHT = 6
_MIN_HEIGHT_FOR_DETAILS = 14


@dataclass
class CallList:
    name: str
    calls: list[CallSummary] = field(default_factory=list)
    cursor: int = 0
    is_loading: bool = True
    problem: str = ""
    _mark_counts: Counter[MarkKind] = field(default_factory=Counter)
    _marks_width: int = 0

    def apply_update(self, update: LogUpdate) -> None:
        if update.is_restart:
            self.calls, self._mark_counts, self._marks_width = [], Counter(), 0
        is_following = self.cursor >= len(self.calls) - 1
        self.calls += update.calls
        for call in update.calls:
            self._mark_counts.update(_list_kinds(call))
            self._marks_width = max(self._marks_width, len(" ".join(_list_kinds(call))))
        self.is_loading, self.problem = update.has_more, update.problem
        if is_following:
            self.move_cursor(len(self.calls))

    def move_cursor(self, offset: int) -> None:
        self.cursor = max(0, min(self.cursor + offset, len(self.calls) - 1))

    def get_visible_indices(self, height: int) -> range:
        detail_height = _DETAIL_HEIGHT * (height >= _MIN_HEIGHT_FOR_DETAILS)
        return get_page(self.cursor, height - _HEADER_HEIGHT - detail_height, len(self.calls))

    def find_index(self, y: int, height: int) -> int | None:
        """Return the index of the call that is drawn on line `y`, if there is one."""
        indices = self.get_visible_indices(height)
        return indices[y - _HEADER_HEIGHT] if 0 <= y - _HEADER_HEIGHT < len(indices) else None

    def render_lines(self, palette: Palette, width: int, height: int) -> list[Line]:
        lines = [self._render_summary(palette)]
        if not self.calls:
            placeholder = "Reading…" if self.is_loading else "No calls yet. Each appears here when its response ends."
            return [*lines, [], *wrap_text(placeholder, width, palette.muted)]
        heading = self._join_cells(width, *([Segment(text)] for text in ("Call", "Question", "Called", "Marks")))
        lines.append(flatten_line(heading, palette.muted))
        for index in self.get_visible_indices(height):
            row = self._render_row(self.calls[index], palette, width)
            lines.append(flatten_line(row, palette.cursor) if index == self.cursor else row)
        if height < _MIN_HEIGHT_FOR_DETAILS:
            return lines
        details = _render_details(self.calls[self.cursor], palette, width)
        return [*fit_height(lines, height - _DETAIL_HEIGHT), [Segment("─" * width, palette.muted)], *details]

    def _render_summary(self, palette: Palette) -> Line:
        line = [Segment(escape_text(self.name), palette.accent), Segment(f" · {format_count(len(self.calls), 'call')}")]
        for kind, count in sorted(self._mark_counts.items()):
            line += [Segment(" · "), Segment(f"{count:,} {kind}", _get_mark_style(kind, palette))]
        return [*line, Segment(" · reading…" * self.is_loading, palette.muted)]

    def _render_row(self, call: CallSummary, palette: Palette, width: int) -> Line:
        reply = Segment(escape_text(call.called)) if call.called else Segment(escape_text(call.reply), palette.muted)
        marks = [Segment(" " * bool(n) + k, _get_mark_style(k, palette)) for n, k in enumerate(_list_kinds(call))]
        number = Segment(str(call.number).rjust(self._get_number_width()), palette.muted)
        return self._join_cells(width, [number], [Segment(escape_text(call.question))], [reply], marks)

    def _get_number_width(self) -> int:
        return max(len("Call"), len(str(len(self.calls))))

    def _join_cells(self, width: int, *cells: Line) -> Line:
        gap = Segment("  ")
        number_width, marks_width = self._get_number_width(), max(len("Marks"), self._marks_width)
        text_width = max(2, width - number_width - marks_width - 3 * len(gap.text))
        widths = number_width, text_width * 2 // 5, text_width - text_width * 2 // 5, marks_width
        return [part for cell, size in zip(cells, widths, strict=True) for part in (gap, *fit_line(cell, size))][1:]


def build_help_page(palette: Palette) -> Group:
    marks = Table.grid(padding=(0, 2))
    for kind, meaning in _MARK_MEANINGS.items():
        marks.add_row(Text(kind, _get_mark_style(kind, palette)), meaning)
    return Group(Text(_MEANING), Text(), marks)


def _list_kinds(call: CallSummary) -> list[MarkKind]:
    return list(dict.fromkeys(mark.kind for mark in call.marks))


def _get_mark_style(kind: MarkKind, palette: Palette) -> Style:
    return palette.warning if kind == "repeated" else palette.error


def _render_details(call: CallSummary, palette: Palette, width: int) -> list[Line]:
    """Return the question, the reply and each mark's reason, wrapped as far as there are spare lines."""
    texts: list[tuple[str, str, Style | None]] = [("Question", call.question, None)]
    texts.append(("Called", call.called, None) if call.called else ("Reply", call.reply, None))
    texts += [(mark.kind.capitalize(), mark.reason, _get_mark_style(mark.kind, palette)) for mark in call.marks]
    entries = [(escape_text(f"{label}: {text}"), style) for label, text, style in texts if text]
    spare_count, lines = _DETAIL_HEIGHT - 1 - len(entries), list[Line]()
    for text, style in reversed(entries):
        wrapped = wrap_text(text, width, style)
        count = max(1, min(len(wrapped), spare_count + 1))
        rest = " ".join(line[0].text for line in wrapped[count - 1 :])
        lines[:0] = [*wrapped[: count - 1], [Segment(rest, style)]]
        spare_count -= count - 1
    return lines
