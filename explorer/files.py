"""Reading of user-supplied text files, and atomic writing of output files."""

import json
import os
import re
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from explorer.errors import UserError
from explorer.paths import expand_user

MAX_TEXT_BYTES = 16 * 2**20

_BETWEEN_VALUES = re.compile(r"(?:\s+|//.*|#.*)*+(?=\S)")
_FENCE = re.compile(r"(\s*)```\w* *$", re.MULTILINE)
_SINGLE_LINE_OBJECT = re.compile(r"\{.*+(?=\n+\{|\s*\Z)")


class EncodingError(UserError):
    """A file's bytes are not valid in the encoding with which it was read."""


def read_bytes(path: Path) -> bytes:
    try:
        with expand_user(path).open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > MAX_TEXT_BYTES:
        raise UserError(f"{path} is over the limit of 16 MB for a file. Split or shorten it.")
    return data


def read_text(path: Path, encoding: str | None = None) -> str:
    data = read_bytes(path)
    try:
        return decode_text(data, encoding)
    except UserError as error:
        raise type(error)(f"{path}: {error}") from error


def decode_text(data: bytes, encoding: str | None = None, first_line: int = 1) -> str:
    """Decode `data` from `encoding`, by default UTF-8 or UTF-16, and normalise its newlines.

    No code page is guessed: the same bytes are valid text in most of them.
    """
    encoding = encoding or json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise EncodingError(_describe_decode_error(error, encoding, first_line)) from error
    except (LookupError, UnicodeError) as error:
        raise UserError(f"'{encoding}' is not a text encoding. Name one such as cp1252.") from error
    if "\0" in text:
        raise UserError("it is not text: it contains NUL bytes. Save it again as UTF-8.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _describe_decode_error(error: UnicodeDecodeError, encoding: str, first_line: int) -> str:
    lines = re.split(r"\r\n?|\n", error.object[: error.start].decode(encoding, "replace"))
    return (
        f"line {first_line + len(lines) - 1} is not valid {encoding.upper().removesuffix('-SIG')}: it has the "
        f"byte 0x{error.object[error.start]:02X} after '{lines[-1][-30:]}'. All or part of the "
        "file has another encoding, such as Windows-1252, Windows-1251, Mac Roman or a DOS code "
        'page. Save it as UTF-8 (in Excel, "CSV UTF-8").'
    )


def strip_code_fence(text: str) -> str:
    """Return `text` without an enclosing Markdown code fence, preserving line numbers."""
    opening = _FENCE.match(text)
    if opening is None:
        return text
    return opening[1] + text[opening.end() :].rstrip().removesuffix("```")


def read_toml[T](path: Path, schema: type[T]) -> T:
    """Parse `path` as `schema`. Errors name the line (syntax) or the key (content)."""
    try:
        return msgspec.convert(tomllib.loads(strip_code_fence(read_text(path))), schema)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, RecursionError) as error:
        raise UserError(f"{path}: {str(error).replace('`$.', '`')}") from error


def iter_json_values(text: str, first_line: int = 1) -> Iterator[tuple[int, Any]]:
    """Yield (starting line number, value) for each value in JSON or JSON Lines `text`.

    An invalid JSON Lines record is yielded as a `UserError`, so that the caller can skip it.
    """
    decoder, line, start, end = json.JSONDecoder(), first_line, 0, 0
    while separator := _BETWEEN_VALUES.match(text, end):
        line += text.count("\n", start, separator.end())
        start = separator.end()
        try:
            value, end = decoder.raw_decode(text, start)
            msgspec.json.encode(value)  # JSON can spell half a surrogate pair, which is no text
        except (ValueError, RecursionError) as error:
            cause = f"is not valid JSON: {getattr(error, 'msg', error)}."
            line_match = _SINGLE_LINE_OBJECT.match(text, start)
            if line_match is None:
                number = first_line + error.lineno - 1 if isinstance(error, json.JSONDecodeError) else line
                raise UserError(f"line {number} {cause}") from error
            value, end = UserError(f"it {cause}"), line_match.end()
        yield line, value


def refuse_existing(path: Path, advice: str = "Remove it, or choose another name.") -> None:
    if os.path.lexists(path):
        raise UserError(f"{path} exists. {advice}")


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a private temporary file that replaces `path` if the block succeeds."""
    try:
        handle, name = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".partial")
        os.close(handle)
        temporary_path = Path(name)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
