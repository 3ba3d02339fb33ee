"""Whole-word matching of commands and options in text."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

_LETTER = r"[^\W_\u0e00-\u0eff\u2e80-\ud7ff]"  # of the scripts that put spaces between words
_WORD_START = rf"(?<!{_LETTER})(?<!{_LETTER}[_-])(?<!\d[.,](?=\d))"
_WORD_END = rf"(?![_-]?{_LETTER})(?!(?<=\d)[.,]\d)"
_QUOTES = r"""["'`*_“”‘’]*"""
_CLAUSE_END = re.compile(rf"{_QUOTES}[ \t]*(?:[.,;:!)\]\n\0<—–。，！]|- |\Z)")
_FINAL_MATCH_SUFFIX = re.compile(rf"{_QUOTES}(?:[!:;\n]|\.\D|,?\s*\S+\s+\S+\s)")


def _make_word_pattern(word: str) -> str:
    before = _WORD_START if re.match(_LETTER, word) else ""
    return before + re.escape(word) + (_WORD_END if re.match(_LETTER, word[-1]) else "")


@lru_cache(64)
def _make_alternation(words: tuple[str, ...]) -> str:
    longest_first = sorted(filter(None, words), key=len, reverse=True)
    return "|".join(map(_make_word_pattern, longest_first)) or "(?!)"


def find_first_word(words: Iterable[str], text: str) -> re.Match[str] | None:
    return re.search(_make_alternation(tuple(words)), text)


def starts_with_word(text: str, word: str) -> bool:
    return bool(word) and text.startswith(word) and re.match(_make_word_pattern(word), text) is not None


def match_prefixes(text: str, options: Iterable[str]) -> list[str]:
    """Return the `options` that `text` starts with, ignoring spacing, best match first."""
    matched = (o for o in options if starts_with_word(text, o) or starts_with_word(text.lstrip(), o.strip()))
    return sorted(matched, key=lambda option: (-len(option.strip()), not text.startswith(option)))


def is_match_pending(text: str, word: str) -> bool:
    """Return whether appending to `text` could change `starts_with_word(text, word)`."""
    if not text:
        return True
    if text.startswith(word) and re.match(_LETTER, word[-1:]):
        ambiguous = ("", "_", "-", ".", ",") if word[-1].isdigit() else ("", "_", "-")
        return text[len(word) :] in ambiguous
    return word.startswith(text) and word != text


def find_choices(words: Iterable[str], text: str, *, any_case: bool = False) -> Iterator[re.Match[str]]:
    """Yield the matches of `words` in `text`, except in lists such as "Yes or No"."""
    word = f"(?:{_make_alternation(tuple(words))})"
    list_pattern = rf"(?:{_QUOTES}, {_QUOTES}{word}){{0,20}}{_QUOTES}(?:,? n?or | ?/ ?){_QUOTES}{word}"
    matches = re.finditer(f"{word}(?P<listed>(?:{list_pattern})+)?", text, re.IGNORECASE * any_case)
    return (match for match in matches if not match["listed"])


def ends_clause(match: re.Match[str]) -> bool:
    """Return whether `match` ends a clause, as in "No, it is not" but not "No doubt"."""
    return _CLAUSE_END.match(match.string, match.end()) is not None


def is_match_final(match: re.Match[str]) -> bool:
    """Return whether more text can no longer make `match` part of a word or of a list."""
    return _FINAL_MATCH_SUFFIX.match(match.string, match.end()) is not None
