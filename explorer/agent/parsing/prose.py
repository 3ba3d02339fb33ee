"""Sentence and word segmentation into half-open token ranges."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

TokenRanges = Iterator[tuple[int, int]]

_SENTENCE_END = re.compile(r"[.!?…][\"'”’)\]*]*$")
_UNSPACED_SENTENCE_END = re.compile(r"[。！？][」』”）]*$")
_ABBREVIATION = re.compile(r"(^\s*\d+|(?<!\w)([A-Z]|e\.g|i\.e|vs|Mr|Mrs|Ms|Dr|Prof|St))\.$")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # scripts without spaces
_WITHIN_WORD = re.compile(r"\w[-.,'’/:@]?\w")
_LOOKBEHIND_TOKENS = 8  # tokens


def split_sentences(pieces: Sequence[str], first: int, stop: int) -> TokenRanges:
    """Yield the range of each sentence in `first:stop`. A newline also ends a sentence."""

    def is_boundary(position: int) -> bool:
        before = "".join(pieces[max(first, position - _LOOKBEHIND_TOKENS) : position])
        if "\n" in pieces[position - 1] or pieces[position].startswith("\n"):
            return True
        if _UNSPACED_SENTENCE_END.search(before):
            return True
        line = before.rpartition("\n")[2]
        return pieces[position][:1].isspace() and bool(_SENTENCE_END.search(line) and not _ABBREVIATION.search(line))

    return _split_ranges(pieces, first, stop, is_boundary)


def split_words(pieces: Sequence[str], first: int, stop: int) -> TokenRanges:
    """Yield the range of each word in `first:stop`, including its leading space.

    Surrounding punctuation is a separate word.
    """

    def is_boundary(position: int) -> bool:
        before, piece = pieces[position - 1], "".join(pieces[position : position + 4])
        if before == " " and not piece[:1].isspace():
            return False
        if before[-1:].isspace() or piece[:1].isspace() or _UNSPACED.match(piece):
            return True
        if not (before[-1].isalnum() or piece[:1].isalnum()):
            return False
        left = "".join(pieces[max(first, position - 2) : position])
        joins = (left[-1:] + piece[:2], left[-2:] + piece[:1])
        return not (_WITHIN_WORD.match(joins[0]) or _WITHIN_WORD.fullmatch(joins[1]))

    return _split_ranges(pieces, first, stop, is_boundary)


def _split_ranges(pieces: Sequence[str], first: int, stop: int, is_boundary: Callable[[int], bool]) -> TokenRanges:
    """Yield the ranges between the boundaries, without trailing whitespace.

    An empty piece is the start of a multi-token character, so it stays with the next piece.
    """
    boundaries = (position for position in range(first + 1, stop) if pieces[position - 1] and is_boundary(position))
    for start, end in pairwise([first, *boundaries, stop]):
        while start < end and pieces[end - 1].isspace():
            end -= 1
        if start < end:
            yield start, end
