"""Decompressing and parsing the copy of a body that is recorded."""

import json
import zlib
from contextlib import suppress
from typing import Any

import msgspec
from compression import zstd

MAX_BODY_BYTES = 64 * 2**20
MAX_STREAM_BYTES = 256 * 2**20  # each token of a stream comes with about 250 bytes of metadata
CONTENT_ENCODINGS = ("identity", "gzip", "x-gzip", "deflate", "zstd")

_AUTO_HEADER_BITS = 32 + zlib.MAX_WBITS  # gzip or zlib


class UnrecordableError(Exception):
    """A call cannot be recorded, and is only forwarded. The message completes "Not recorded: "."""


class BodyDecoder:
    """Decompresses a body incrementally, up to `limit` decompressed bytes."""

    def __init__(self, name: str, content_encoding: str, limit: int = MAX_BODY_BYTES) -> None:
        self.limit = limit
        self._name = name
        self._encoding = content_encoding.strip().lower() or "identity"
        self._decompressor: Any = None
        self._size = 0

    def decode_chunk(self, chunk: bytes) -> bytes:
        if self._encoding not in CONTENT_ENCODINGS:
            raise UnrecordableError(f"the {self._name}'s Content-Encoding is not gzip, deflate or zstd.")
        if self._encoding == "identity":
            return self._count_bytes(chunk)
        decoded = bytearray()
        try:
            while chunk:  # a body may have several gzip members or zstd frames
                if self._decompressor is None or self._decompressor.eof:
                    self._decompressor = self._create_decompressor(chunk[0])
                decoded += self._count_bytes(self._decompressor.decompress(chunk, self.limit - self._size + 1))
                chunk = self._decompressor.unused_data
        except (zlib.error, zstd.ZstdError) as error:
            raise UnrecordableError(f"the {self._name} is not valid {self._encoding} data.") from error
        return bytes(decoded)

    def _count_bytes(self, decoded: bytes) -> bytes:
        self._size += len(decoded)
        if self._size > self.limit:
            raise UnrecordableError(f"the {self._name} is over the limit of {self.limit >> 20} MB.")
        return decoded

    def _create_decompressor(self, first_byte: int) -> Any:
        if self._encoding == "zstd":
            return zstd.ZstdDecompressor()
        is_raw = self._encoding == "deflate" and first_byte & 0x0F != zlib.DEFLATED  # no zlib header
        return zlib.decompressobj(-zlib.MAX_WBITS if is_raw else _AUTO_HEADER_BITS)


def filter_accept_encoding(header: str) -> str:
    """Return the Accept-Encoding value `header` without the encodings that cannot be recorded."""
    entries = (entry.strip() for entry in header.split(","))
    supported = (entry for entry in entries if entry.partition(";")[0].strip().lower() in CONTENT_ENCODINGS)
    return ", ".join(supported) or "identity"


def parse_object(data: bytes | bytearray) -> dict[str, Any] | None:
    """Return the JSON object in `data`, or None. NaN and infinities, which JSON lacks, become null."""
    value = None
    with suppress(ValueError, RecursionError):
        try:
            value = msgspec.json.decode(data)
        except ValueError:  # the standard library is slower, and accepts what clients and servers do
            value = json.loads(data.decode("utf-8-sig", "replace"), parse_constant=lambda _: None, strict=False)
    return value if isinstance(value, dict) else None
