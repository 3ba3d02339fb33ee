"""A conversation's tokens, wrapped into rows."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from typing import Literal, NamedTuple

from rich.cells import cell_len, chop_cells

from explorer.analysis.words.analysis import get_role_name
from explorer.core.conversation import STOP_REASONS, Conversation, Decision, Omission
from explorer.core.targets import TokenSpan
from explorer.formatting import escape_text

CellStyle = Literal["text", "role", "quiet", "marker", "chosen", "struck"]
# A thread, and a position in it. A rerun's threads count down from -1.
TokenPosition = tuple[int, int]

_GUTTER = 7
_SPLIT_WIDTH = 64
_MAX_UNTOKENIZED_CHARACTERS = 2000


class Cell(NamedTuple):
    text: str
    style: CellStyle = "text"
    position: TokenPosition | None = None


class FlowOptions(NamedTuple):
    """Layout options. Token spans refer to the decision's thread."""

    template: bool
    struck: tuple[TokenSpan, ...] = ()
    revealed: tuple[TokenSpan, ...] = ()  # the template's tokens that show anyway
    row_starts: frozenset[int] = frozenset()
    omissions: tuple[Omission, ...] = ()  # text that this branch lacks


Row = list[Cell]


class TextFlow:
    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.row_of: dict[TokenPosition, int] = {}
        for number, row in enumerate(rows):
            for cell in row:
                if cell.position is not None:
                    self.row_of.setdefault(cell.position, number)
        self.positions = list(self.row_of)

    def find_token(self, number: int, x: int) -> TokenPosition | None:
        """Return the last token of row `number` that starts at or before `x`, else its first."""
        position, used = None, 0
        for cell in self.rows[number]:
            if cell.position is not None and (position is None or used <= x):
                position = cell.position
            used += cell_len(cell.text)
        return position

    def move_by_tokens(self, position: TokenPosition, offset: int) -> TokenPosition:
        return self.positions[min(max(0, self.positions.index(position) + offset), len(self.positions) - 1)]

    def move_by_rows(self, position: TokenPosition, offset: int) -> TokenPosition:
        """Return the token `offset` rows below `position`.

        Rows with no token of their own, such as the continuation of a long token, are skipped.
        """
        start, column, step = (self.row_of[position], self.get_column(position), 1 if offset > 0 else -1)
        target = min(max(0, start + offset), len(self.rows) - 1)
        onward = range(target, len(self.rows) if offset > 0 else -1, step)
        candidates = (self.find_token(row, column) for row in (*onward, *range(target, start, -step)))
        return next((other for other in candidates if other not in (None, position)), position)

    def get_column(self, position: TokenPosition) -> int:
        row = self.rows[self.row_of[position]]
        before = row[: [cell.position for cell in row].index(position)]
        return sum(cell_len(cell.text) for cell in before)


@lru_cache(4)
def wrap_conversation(
    conversation: Conversation, decision: Decision | None, branch: Conversation | None, options: FlowOptions, width: int
) -> TextFlow:
    indices = range(len(conversation.messages))
    if branch is None:
        return TextFlow(_build_rows(conversation, indices, decision, options, width))
    fork = min(branch.fork_index, len(indices)) if branch.scenario == conversation.scenario else len(indices)
    is_split = width >= _SPLIT_WIDTH and fork < len(indices)
    half = width // 2 if is_split else width
    rerun = _build_rows(
        branch, range(branch.fork_index, len(branch.messages)), None, FlowOptions(options.template), half - 1
    )
    rerun = [[Cell("rerun", "chosen")], *(list(map(_to_rerun_cell, row)) for row in rerun)]
    if not is_split:
        return TextFlow(_build_rows(conversation, indices, decision, options, width) + rerun)
    original = [[Cell("original", "quiet")], *_build_rows(conversation, indices[fork:], decision, options, half - 1)]
    rows = _build_rows(conversation, indices[:fork], decision, options, width)
    for number in range(max(len(original), len(rerun))):
        left, right = (side[number] if number < len(side) else [] for side in (original, rerun))
        gap = " " * (half - 1 - sum(cell_len(cell.text) for cell in left))
        rows.append([*left, Cell(f"{gap}│ ", "quiet"), *right])
    return TextFlow(rows)


def _to_rerun_cell(cell: Cell) -> Cell:
    return cell._replace(position=cell.position and (-1 - cell.position[0], cell.position[1]))


def _build_rows(
    conversation: Conversation, messages: range, decision: Decision | None, options: FlowOptions, width: int
) -> list[Row]:
    rows: list[Row] = []
    markers = {(point.thread, point.position): Cell("▹", "marker") for point in conversation.decisions}
    if decision is not None:
        markers[decision.thread, decision.position] = Cell("▶", "chosen")
    for index in messages:
        for omission in (o for o in options.omissions if (o.message, o.position) == (index, None)):
            struck = _wrap_cells(_bracket_removed(_split_words(omission.text, "struck")), max(2, width - _GUTTER))
            rows += [[Cell(" " * _GUTTER), *row] for row in struck]
        cells = _bracket_removed(_iter_cells(conversation, index, decision, markers, options))
        for number, row in enumerate(_wrap_cells(cells, max(2, width - _GUTTER))):
            name = "" if number else get_role_name(conversation, index)
            rows.append([Cell(f"{name:<{_GUTTER}}", "role"), *row])
    if messages.stop == len(conversation.messages):
        status = STOP_REASONS[conversation.stop] if conversation.stop else "…"
        words = (Cell(f"{word} ", "quiet") for word in status.split())
        rows += [[Cell(" " * _GUTTER), *row] for row in _wrap_cells(words, max(2, width - _GUTTER), True)]
    return rows


def _iter_cells(
    conversation: Conversation,
    index: int,
    decision: Decision | None,
    markers: dict[TokenPosition, Cell],
    options: FlowOptions,
) -> Iterator[Cell]:
    """Yield the cells of message `index`.

    The decision's thread is used if it contains the message, since that was the model's input.
    """
    candidates = [n for n, thread in enumerate(conversation.threads) if index < len(thread.spans)]
    if not candidates:
        yield from _split_words(conversation.messages[index].content, "quiet")
        return
    number = decision.thread if decision and decision.thread in candidates else candidates[0]
    thread = conversation.threads[number]
    span, readable = thread.spans[index], dict(thread.joined)
    end = thread.spans[index + 1].start if index + 1 < len(thread.spans) else len(thread.ids)
    is_seen = decision is not None and number == decision.thread
    struck, revealed = (
        {token for passage in passages if is_seen and passage.first < end for token in passage.positions}
        for passages in (options.struck, options.revealed)
    )
    previous, has_text = None, False  # the latter of the line so far
    for position in range(span.start if index else 0, end + (end == len(thread.ids))):
        for omission in (o for o in options.omissions if is_seen and (o.message, o.position) == (index, position)):
            yield from [Cell("\n" if omission.text.startswith("\n") else " ")] * has_text
            yield from _split_words(omission.text.lstrip("\n"), "struck")
            yield Cell(" " * (position == span.start))
            has_text = True
        marker = markers.get((number, position))
        if marker:
            yield marker
        in_message = span.start <= position < span.stop
        if position < end and (in_message or options.template or marker or position in revealed):
            is_plain = in_message and position >= span.reasoning_stop
            text = readable.get(position, thread.pieces[position])
            style: CellStyle = "struck" if position in struck else "text" if is_plain else "quiet"
            jumps = previous not in (None, position - 1) and {previous, position} & revealed
            if jumps or (has_text and is_seen and position in options.row_starts):
                yield Cell("\n")
            yield Cell(text, style, (number, position))
            _, broke, last_line = text.rpartition("\n")
            previous, has_text = position, bool(last_line.strip()) or (has_text and not broke)


def _split_words(text: str, style: CellStyle) -> Iterator[Cell]:
    """Yield the cells of the beginning of `text`, which has no tokens."""
    return (Cell(word, style) for word in re.findall(r" ?[^ \n]+| |\n", text[:_MAX_UNTOKENIZED_CHARACTERS]))


def _bracket_removed(cells: Iterator[Cell]) -> Iterator[Cell]:
    """Bracket removed tokens, since plain text and some terminals have no strikethrough."""
    for is_struck, run in groupby(cells, lambda cell: cell.style == "struck"):
        opening, closing = ([Cell(mark, "chosen")] * is_struck for mark in "⟦⟧")
        yield from (*opening, *run, *closing)


def _wrap_cells(cells: Iterator[Cell], width: int, anywhere: bool = False) -> list[Row]:
    """Wrap `cells` to `width`, breaking before a word where possible."""
    rows: list[Row] = [[]]
    used = word = 0  # cells used in the last row; where in it the last word starts
    for cell in cells:
        *ended, rest = cell.text.split("\n")
        for number, part in enumerate([*ended, rest] if rest or not ended else ended):
            breaks = number < len(ended)
            text = escape_text(part) or " " * breaks
            for chunk in chop_cells(text, width) if cell_len(text) > width else [text]:
                word = len(rows[-1]) if anywhere or chunk.startswith(" ") else word
                if used + cell_len(chunk) > width:
                    moved = rows[-1][word:] if word else []
                    used = sum(cell_len(item.text) for item in moved)
                    if used + cell_len(chunk) > width:
                        moved, used = [], 0
                    del rows[-1][len(rows[-1]) - len(moved) :]
                    rows.append(moved)
                    word = 0
                rows[-1].append(cell._replace(text=chunk))
                used += cell_len(chunk)
            if breaks:
                rows.append([])
                used = word = 0
    return rows[:-1] if len(rows) > 1 and not rows[-1] else rows
