"""Base class for lists of intervention targets: a heading, rows, a cursor and a footer."""

from abc import abstractmethod
from collections.abc import Sequence

from rich.segment import Segment

from explorer.errors import UserError
from explorer.views.rendering.lines import Line, fit_height, fit_line, flatten_line, get_page
from explorer.views.view import Frame, RenderOutput, View, dim_if_stale
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot


class ListView[T](View):
    empty_message = "Computing…"

    @abstractmethod
    def list_items(self, snapshot: Snapshot) -> Sequence[T]:
        """Return one item for each row."""

    def get_empty_message(self, snapshot: Snapshot) -> str:
        return self.empty_message

    def format_heading(self, snapshot: Snapshot, frame: Frame) -> str:
        raise NotImplementedError

    def render_row(self, snapshot: Snapshot, frame: Frame, item: T) -> Line:
        raise NotImplementedError

    def format_summary(self, snapshot: Snapshot, items: Sequence[T], width: int) -> str:
        raise NotImplementedError

    def get_cursor(self, snapshot: Snapshot, items: Sequence[T]) -> int:
        return min(max((0, *snapshot.display.cursors.get(self.name, ()))), len(items) - 1)

    def get_cursor_item(self, snapshot: Snapshot) -> T:
        if not len(items := self.list_items(snapshot)):
            raise UserError(self.get_empty_message(snapshot))
        return items[self.get_cursor(snapshot, items)]

    def set_cursor(self, snapshot: Snapshot, items: Sequence[T], position: int) -> ActionResult:
        return ActionResult(snapshot.state.set_cursor(self.name, position))

    def render_lines(self, snapshot: Snapshot, frame: Frame) -> RenderOutput:
        if not (items := self.list_items(snapshot)):
            return self.get_empty_message(snapshot)
        palette, position = frame.palette, self.get_cursor(snapshot, items)
        lines = [[Segment(self.format_heading(snapshot, frame), palette.muted)]]
        for index in get_page(position, frame.height - 2, len(items)):
            line = fit_line(self.render_row(snapshot, frame, items[index]), frame.width)
            lines.append(flatten_line(line, frame.cursor_style) if index == position else line)
        footer = f"{position + 1:,}/{len(items):,} · "
        footer += self.format_summary(snapshot, items, frame.width - len(footer))
        lines = [*fit_height(lines, frame.height - 1), [Segment(footer, palette.muted)]]
        return dim_if_stale(snapshot, lines, palette)

    def move_cursor(self, snapshot: Snapshot, frame: Frame, across: int, down: int) -> ActionResult | None:
        if not len(items := self.list_items(snapshot)):
            return None
        target = self.get_cursor(snapshot, items) + across + down
        return self.set_cursor(snapshot, items, max(0, min(target, len(items) - 1)))

    def handle_click(self, snapshot: Snapshot, frame: Frame, x: int, y: int) -> ActionResult | None:
        if not 0 < y < frame.height - 1 or not len(items := self.list_items(snapshot)):
            return None
        top = get_page(self.get_cursor(snapshot, items), frame.height - 2, len(items)).start
        return self.set_cursor(snapshot, items, min(top + y - 1, len(items) - 1))

    def is_checkbox(self, frame: Frame, x: int, y: int) -> bool:
        return x < len("[x]") and 0 < y < frame.height - 1
