"""Rows × tokens as cells, of which only the visible part is laid out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

import numpy as np
from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style

from explorer.core.units import select_top_indices
from explorer.formatting import escape_text, truncate_text
from explorer.views.rendering.lines import Line, choose_fitting, get_page
from explorer.views.rendering.themes import Palette

_WORD_WIDTH = 10

Glyphs = tuple[tuple[str, Style | None], ...]  # for each level


@dataclass(frozen=True)
class Columns:
    """Grid columns, each of which represents one token or, in the overview, several."""

    starts: tuple[int, ...]
    widths: tuple[int, ...]
    stop: int  # the token at which they end

    @classmethod
    def from_cursor(cls, token: int, pieces: tuple[str, ...], zoom: str, width: int) -> "Columns":
        """`zoom` is "words", "tokens", or any other value for the overview."""
        if zoom == "words":
            return next(page for page in _paginate_tokens(pieces, width) if token < page.stop)
        if zoom == "tokens":
            shown = get_page(token, width, len(pieces))
            return cls(tuple(shown), (1,) * len(shown), shown.stop)
        starts = tuple(range(0, len(pieces), -(-len(pieces) // width)))
        cell_width = max(1, min(_WORD_WIDTH, width // len(pieces)))
        return cls(starts, (cell_width,) * len(starts), len(pieces))

    def find_column(self, token: int) -> int:
        return int(np.searchsorted(self.starts, token, side="right")) - 1

    def find_token(self, x: int) -> int | None:
        index = int(np.searchsorted(np.cumsum(self.widths), x, side="right"))
        return self.starts[index] if x >= 0 and index < len(self.starts) else None

    def find_peak_token(self, sizes: np.ndarray, index: int) -> int:
        """Return the token with the largest value of `sizes` in column `index`."""
        start, stop = self.starts[index], (*self.starts, self.stop)[index + 1]
        return start + int(sizes[start:stop].argmax())

    def pool_values(self, values: np.ndarray) -> np.ndarray:
        """Return the value with the largest magnitude for each row and column."""
        high, low = (ufunc.reduceat(values[:, : self.stop], self.starts, axis=1) for ufunc in (np.fmax, np.fmin))
        return np.where(high >= -low, high, low)

    def render_row(self, levels: np.ndarray, glyphs: Glyphs, cursor: int | None, palette: Palette) -> Line:
        line: Line = []
        cells = zip(levels.tolist(), self.widths, strict=True)
        keyed = ((level, index == cursor, width) for index, (level, width) in enumerate(cells))
        for (level, is_cursor), run in groupby(keyed, lambda cell: cell[:2]):
            width, (glyph, style) = sum(cell[2] for cell in run), glyphs[level]
            if is_cursor:
                line.append(Segment("◉" * width, palette.accent + palette.cursor))
            elif line and (glyph == " " or line[-1].style is style) and line[-1].text[-1] != "◉":
                line[-1] = Segment(line[-1].text + glyph * width, line[-1].style)
            else:
                line.append(Segment(glyph * width, style))
        return line

    def render_tokens(self, pieces: tuple[str, ...], cursor: int, palette: Palette) -> Line:
        """Return a line with each token's text under its column."""
        shades = (None, palette.muted)
        return [
            Segment(
                set_cell_size(escape_text(pieces[token]), width),
                palette.accent if token == cursor else shades[token % 2],
            )
            for token, width in zip(self.starts, self.widths, strict=True)
        ]

    def render_regions(self, starts: Sequence[tuple[int, str]], palette: Palette, width: int) -> Line:
        """Return a line that labels each prompt region from its first token in `starts`."""
        edges = np.cumsum([0, *self.widths]).tolist()
        names = {edges[max(0, self.find_column(token))]: name for token, name in starts if token < self.stop}
        return [
            Segment(f"├{name}".ljust(min(end, edges[-1]) - x, "─")[: end - x], palette.muted)
            for (x, name), end in zip(names.items(), [*names, width][1:], strict=True)
        ]

    def render_labels(self, sizes: np.ndarray, pieces: tuple[str, ...], width: int, rows: int) -> list[Line]:
        """Return labels for the tokens with the largest `sizes`, each pointing at its column."""
        placed: list[list[tuple[int, str]]] = [[] for _ in range(rows)]
        strongest = self.pool_values(sizes[None])[0]
        for index in select_top_indices(strongest, width // 4).tolist():
            column, piece = index * self.widths[index], pieces[self.find_peak_token(sizes, index)]
            word = truncate_text(escape_text(piece).strip() or "␣", _WORD_WIDTH)
            size = cell_len(word) + 1
            left, text = (column, f"╰{word}") if column + size <= width else (column + 1 - size, f"{word}╯")
            for row in placed if left >= 0 and strongest[index] > 0 else ():
                if all(left > x + cell_len(t) or x > left + size for x, t in row):
                    row.append((left, text))
                    break
        return [[Segment(join_labels(sorted(row)))] for row in placed]


def render_token_context(pieces: tuple[str, ...], token: int, palette: Palette, width: int) -> Line:
    """Return the index and text of `token`, with as many neighbours as fit in `width`."""

    def render_window(before: int, after: int) -> Line:
        text = "".join(pieces[max(0, token - before) : token])
        return [
            Segment(f" @{token} {escape_text(text)}", palette.muted),
            Segment(escape_text(pieces[token]), palette.cursor),
            Segment(escape_text("".join(pieces[token + 1 : token + 1 + after])), palette.muted),
        ]

    return choose_fitting(width, *(render_window(after // 2, after) for after in range(8, -1, -1)))


def join_labels(labels: list[tuple[int, str]]) -> str:
    text = ""
    for column, label in labels:
        text = set_cell_size(text, column) + label
    return text


@lru_cache(4)
def _paginate_tokens(pieces: tuple[str, ...], page_width: int) -> list[Columns]:
    pages: list[dict[int, int]] = [{}]
    for token, piece in enumerate(pieces):
        width = max(1, min(_WORD_WIDTH, page_width, cell_len(escape_text(piece))))
        if sum(pages[-1].values()) + width > page_width:
            pages.append({})
        pages[-1][token] = width
    return [Columns(tuple(page), tuple(page.values()), max(page) + 1) for page in pages]
