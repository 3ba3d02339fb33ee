"""Escaping, truncation and number formatting for display."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain

from rich.cells import cell_len, set_cell_size

_CONTROL_SYMBOLS = {"\n": "↵", "\t": "⇥", "\x1b": "␛"}
# Controls, bidirectional overrides, joiners and the like: all that acts instead of showing.
_UNPRINTABLE_CATEGORIES = {"Cc", "Cf", "Cs", "Co", "Cn", "Zl", "Zp"}
# Terminals disagree on the width of an emoji followed by a variation selector or a skin tone.
_MODIFIERS = {*range(0xFE00, 0xFE10), *range(0x1F3FB, 0x1F400), *range(0xE0100, 0xE01F0)}


def escape_text(text: str) -> str:
    """Escape unprintable characters and emoji modifiers in `text`.

    All external text must pass through this before it reaches a terminal, a page or a spreadsheet.
    """
    if text.isascii() and text.isprintable():
        return text
    return "".join(map(_escape_character, text))


def escape_lines(text: str) -> str:
    return "\n".join(map(escape_text, text.split("\n")))


@lru_cache(4096)
def _escape_character(character: str) -> str:
    if character in _CONTROL_SYMBOLS:
        return _CONTROL_SYMBOLS[character]
    if unicodedata.category(character) in _UNPRINTABLE_CATEGORIES or ord(character) in _MODIFIERS:
        return character.encode("unicode_escape").decode()
    return character


def quote_text(piece: str, width: int = 24) -> str:
    """Escape `piece`, truncate it to `width` and quote it, so that its spaces are visible."""
    return f'"{truncate_text(escape_text(piece), width)}"'


def truncate_text(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, max(0, width - 1)) + "…"


def format_signed(value: float, digits: int = 2) -> str:
    return f"{value:+.{digits}f}".replace("-", "−")


def format_compact(value: float) -> str:
    """Format `value` with its sign in at most six cells."""
    size = abs(value)
    if size >= 99_999.5:
        return f"{value:+.0e}".replace("e+", "e").replace("-", "−")
    return format_signed(value, next((n for n in (3, 2, 1) if round(size, n) < 10 ** (4 - n)), 0))


def format_probability(logprob: float) -> str:
    """Format exp(`logprob`) without rounding 1e-9 to 0 or 0.9999997 to 1."""
    complement = -math.expm1(min(0.0, logprob))
    if complement <= 0:
        return "≈1"
    if complement < 1e-9:
        return f"1−{_format_scientific(math.log(complement))}"
    if complement < 0.01:
        return f"{1 - complement:.{math.ceil(-math.log10(complement))}f}"
    return f"{1 - complement:.2f}" if complement < 0.99 else _format_scientific(logprob)


def _format_scientific(logarithm: float) -> str:
    exponent, fraction = divmod(logarithm / math.log(10), 1)
    mantissa = round(10**fraction, 1)
    return f"1e{exponent + 1:.0f}" if mantissa == 10 else f"{mantissa:g}e{exponent:.0f}"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def tally_remarks(remarks_by_row: Iterable[Iterable[str]], noun: str) -> Iterator[tuple[str, str]]:
    """Yield a topic for each distinct remark, with the number of rows that have it."""
    for remark, count in Counter(chain.from_iterable(remarks_by_row)).most_common():
        yield "Caution", f"{remark} ({format_count(count, noun)})"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
