"""Base class of the check views: a summary, a table with a cursor, and row details."""

from abc import abstractmethod
from typing import ClassVar

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment

from explorer.experiments.check.verdicts import CheckVerdict
from explorer.formatting import escape_text, truncate_text
from explorer.keys import get_key
from explorer.views.rendering.lines import Line, fit_height, fit_line, get_page, wrap_text
from explorer.views.view import Frame, RenderOutput, View
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot

_DETAIL_HEIGHT = 3  # lines about the row under the cursor
_TALL_HEIGHT = 30  # rows from which the findings fit above the table
_MAX_OPTION_WIDTH = 26
_MIN_TEXT_WIDTH = 20


class CheckTable(View):
    pane = "check"
    retry_actions: ClassVar[tuple[str, ...]]  # the actions that restart the check
    flex_column: ClassVar[int]  # the column that takes the remaining width
    limit = "A check shows only what these questions do. Keep some aside to test the final fix."

    @abstractmethod
    def get_verdict(self, snapshot: Snapshot) -> CheckVerdict | None:
        """Return the verdict to draw, or None while it is pending."""

    @abstractmethod
    def count_rows(self, verdict: CheckVerdict) -> int:
        """Return the number of table rows."""

    @abstractmethod
    def format_summary(self, verdict: CheckVerdict) -> list[str]:
        """Return the lines above the table."""

    @abstractmethod
    def build_table(self, verdict: CheckVerdict, rows: range) -> list[list[str]]:
        """Return the heading, then the cells of `rows`."""

    @abstractmethod
    def format_detail(self, verdict: CheckVerdict, row: int) -> list[str]:
        """Return the lines that describe `row`, below the table."""

    def get_cursor(self, snapshot: Snapshot, verdict: CheckVerdict) -> int:
        index, *_ = (*snapshot.display.cursors.get(f"check {self.name}", ()), 0)
        return max(0, min(index, self.count_rows(verdict) - 1))

    def render_lines(self, snapshot: Snapshot, frame: Frame) -> RenderOutput:
        palette = frame.palette
        if (verdict := self.get_verdict(snapshot)) is None:
            keys = ", then ".join(map(get_key, self.retry_actions))
            text = f"Checking. Its progress is at the top right; if it has stopped, press {keys}."
            return wrap_text(text, frame.width, palette.muted)
        cursor, (lines, rows) = (self.get_cursor(snapshot, verdict), self._compute_layout(snapshot, verdict, frame))
        table = self.build_table(verdict, rows)
        heading, *texts = _align_columns(table, self.flex_column, frame.width)
        lines.append([Segment(heading, palette.muted)])
        styles = {"broken": palette.error, "wrong": palette.warning, "fixed": palette.accent}
        styles["untested"] = palette.warning
        for row, text, cells in zip(rows, texts, table[1:], strict=True):
            style = palette.cursor if row == cursor else styles.get(cells[0])
            lines.append(fit_line([Segment(text, style)], frame.width))
        *leading, last = self.format_detail(verdict, cursor)
        detail = wrap_text("\n".join(leading), frame.width)[: _DETAIL_HEIGHT - 1]
        return fit_height(lines, frame.height - _DETAIL_HEIGHT) + detail + wrap_text(last, frame.width, palette.muted)

    def move_cursor(self, snapshot: Snapshot, frame: Frame, across: int, down: int) -> ActionResult | None:
        if (verdict := self.get_verdict(snapshot)) is None:
            return None
        return self._set_cursor(snapshot, self.get_cursor(snapshot, verdict) + down)

    def handle_click(self, snapshot: Snapshot, frame: Frame, x: int, y: int) -> ActionResult | None:
        if (verdict := self.get_verdict(snapshot)) is None:
            return None
        lines, rows = self._compute_layout(snapshot, verdict, frame)
        row = rows.start + y - len(lines) - 1
        return self._set_cursor(snapshot, row) if row in rows else None

    def _set_cursor(self, snapshot: Snapshot, row: int) -> ActionResult:
        return ActionResult(snapshot.state.set_cursor(f"check {self.name}", row))

    def _compute_layout(self, snapshot: Snapshot, verdict: CheckVerdict, frame: Frame) -> tuple[list[Line], range]:
        texts = self.format_summary(verdict)
        if frame.height >= _TALL_HEIGHT:
            findings = self.get_analysis(snapshot).list_findings(snapshot)
            texts += (text for topic, text in findings if topic != "Check" and text)
        lines = [*wrap_text("\n".join(texts), frame.width)[: frame.height // 2], []]
        height = frame.height - len(lines) - _DETAIL_HEIGHT - 2
        return lines, get_page(self.get_cursor(snapshot, verdict), height, self.count_rows(verdict))


def _align_columns(table: list[list[str]], flex_column: int, width: int) -> list[str]:
    cells = [list(map(escape_text, row)) for row in table]
    natural = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for max_width in range(_MAX_OPTION_WIDTH, 5, -1):
        widths = [min(max_width, length) * (index != flex_column) for index, length in enumerate(natural)]
        if (remaining := width - sum(widths) - 2 * (len(widths) - 1)) >= _MIN_TEXT_WIDTH:
            break
    widths[flex_column] = max(1, min(remaining, natural[flex_column]))
    rows = (zip(row, widths, strict=True) for row in cells)
    return ["  ".join(set_cell_size(truncate_text(c, size), size) for c, size in row) for row in rows]
