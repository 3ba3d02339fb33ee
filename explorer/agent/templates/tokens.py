"""Text to token ids and back. Ids are the source of truth: nothing is decoded and re-encoded."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import takewhile
from typing import Any

from explorer.errors import UserError

# Byte-level vocabularies spell printable bytes as themselves, and the others from U+0100 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_UNPRINTABLE)}

_CONTEXT_TOKENS = 16  # tokens of context with which a continuation is tokenised


class TokenCodec:
    def __init__(self, tokenizer: Any, stop_ids: frozenset[int]) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        self.bytes_of = cache(self._decode_token_bytes)
        self.piece = cache(self._decode_piece)
        # Decoders drop a leading space at the start, so tokens are decoded after another.
        self._anchor = self._find_anchor_token()
        self._anchor_length = len(self._decode_ids(self._anchor))

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The control tokens and tags that are one token each."""
        return {name: token for name, token in self.tokenizer.get_added_vocab().items() if name.strip()}

    def encode_fragment(self, text: str, *, shielded: bool = False) -> list[int]:
        """Encode `text` without adding special tokens.

        With `shielded`, control tokens marked by `ChatRenderer.escape_control_tokens` stay text.
        """
        settings = {"sanitize_control_tokens": True} if shielded else {}
        return self._call_tokenizer(text, add_special_tokens=False, **settings)["input_ids"]

    def encode_text(self, text: str) -> list[int]:
        """Encode a complete raw text: one start token if the tokenizer adds any, no end token."""
        encoded = self._call_tokenizer(text, return_special_tokens_mask=True)
        ids, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
        start = ids[: sum(takewhile(bool, is_added))]
        content = [token for token, added in zip(ids, is_added, strict=True) if not added]
        return content if content[: len(start)] == start else start + content

    def decode_bytes(self, ids: Sequence[int]) -> bytes:
        return b"".join(map(self.bytes_of, ids))

    def decode_tail(self, ids: Sequence[int]) -> str:
        return self.decode_bytes(ids[-_CONTEXT_TOKENS:]).decode(errors="ignore")

    def encode_continuation(self, ids: Sequence[int], text: str, *, shielded: bool = False) -> list[int]:
        """Return the tokens of `text` as a continuation of `ids`."""
        for prefix in (self.decode_tail(ids), "\n", "0"):
            with suppress(UserError):
                before = self.encode_fragment(prefix)
                after = self.encode_fragment(prefix + text, shielded=shielded)
                if after[: len(before)] == before:
                    return after[len(before) :]
        return self.encode_fragment(text, shielded=shielded)

    def find_token_boundary(self, text: str) -> int:
        """Return the offset of the last unshielded added token in `text`, or else 0.

        The tokenizer splits at added tokens first, so the text from there can be encoded alone.
        """
        for match in self._reversed_added.finditer(text[::-1]):
            start = len(text) - match.end()
            if not start or unicodedata.category(text[start - 1]) != "Co":  # a shield's marker
                return start
        return 0

    @cached_property
    def _reversed_added(self) -> re.Pattern[str]:
        names = sorted(self.added_tokens, key=len, reverse=True)
        return re.compile("|".join(re.escape(name[::-1]) for name in names) or "(?!)")

    def would_merge(self, ids: Sequence[int], text: str) -> bool:
        """Return whether appending `text` would change the tokenization of the end of `ids`."""
        tail = self.decode_tail(ids)
        before = self.encode_fragment(tail)
        return self.encode_fragment(tail + text)[: len(before)] != before

    def _call_tokenizer(self, text: str, **settings: bool) -> Any:
        try:
            return self.tokenizer(text, **settings)
        except UserError:
            raise
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise UserError(
                f"The model's tokenizer cannot encode '{text[-60:]}': {error}. Keep to its vocabulary."
            ) from error

    def _find_anchor_token(self) -> list[int]:
        special = set(self.tokenizer.all_special_ids)
        for token in range(len(self.tokenizer)):
            is_byte = str(self.tokenizer.convert_ids_to_tokens(token)).startswith("<0x")
            if token not in special and not is_byte:
                text = self._decode_ids([token])
                if text.strip() and "\ufffd" not in text:
                    return [token]
        return []

    def _decode_ids(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _decode_token_bytes(self, token: int) -> bytes:
        text = self._decode_ids([*self._anchor, token])[self._anchor_length :]
        if "\ufffd" in text:  # part of a character
            name = self.tokenizer.convert_ids_to_tokens(token)
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
                return bytes.fromhex(byte[1])
            if all(letter in _BYTE_OF for letter in name):
                return bytes(_BYTE_OF[letter] for letter in name)
        return text.encode()

    def _decode_piece(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="backslashreplace") or f"<{token}>"
