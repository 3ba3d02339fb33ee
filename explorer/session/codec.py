"""Encode records as blobs and back: compressed JSON, with one blob per array.

Blobs are content-addressed, so unchanged data is stored once.
"""

import hashlib
import math
import zlib
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

MAX_BLOB_BYTES = 2**27
MAX_STEP_BYTES = 2**30

Blobs = dict[str, bytes]  # not yet compressed


class CorruptDataError(Exception):
    pass


class UnknownSchemaError(CorruptDataError):
    """A blob has the right checksum, but a field, tag or value that this release does not know."""


DECODE_ERRORS = (CorruptDataError, zlib.error, ValueError, TypeError, LookupError, RecursionError)


class ArrayReference(msgspec.Struct, forbid_unknown_fields=True):
    array: str = msgspec.field(name="array")
    dtype: Literal["<f4", "<f8", "<u2", "<i4"] = msgspec.field(name="dtype")
    shape: tuple[Annotated[int, msgspec.Meta(ge=0, le=MAX_BLOB_BYTES)], ...] = msgspec.field(name="shape")
    sparse: bool = msgspec.field(name="sparse")


def _hash_blob(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def encode_value(value: Any) -> tuple[str, Blobs]:
    """Return the name of the blob for `value`, and all blobs needed to decode it."""
    blobs: Blobs = {}

    def add_blob(data: bytes) -> str:
        name = _hash_blob(data)
        blobs[name] = data
        return name

    def encode_array(array: np.ndarray) -> ArrayReference:
        flat, mask = array.ravel(), b""
        if flat.dtype.kind == "f" and not (is_present := ~np.isnan(flat)).all():
            flat, mask = flat[is_present], np.packbits(is_present).tobytes()
        if not np.isfinite(flat).all():
            raise CorruptDataError("a figure is not finite")
        # All first bytes, then all second bytes, and so on: this compresses far better.
        planes = flat.view(np.uint8).reshape(-1, flat.itemsize).T.tobytes()
        dtype: Any = array.dtype.str
        return ArrayReference(add_blob(mask + planes), dtype, array.shape, bool(mask))

    return add_blob(msgspec.json.encode(value, enc_hook=encode_array)), blobs


def compress_blob(data: bytes) -> bytes:
    return zlib.compress(data, 3)


class BlobDecoder:
    """Decodes the blobs of one step, and limits their total uncompressed size."""

    def __init__(self, fetch: Callable[[str], bytes], previous: "BlobDecoder | None" = None) -> None:
        """Reuse the values decoded by `previous`, since steps share most of their blobs."""
        self._fetch, self._remaining_bytes = fetch, MAX_STEP_BYTES
        self._decoded: dict[tuple[str, Any], Any] = {}
        self._previous = previous._decoded if previous else {}

    def decode_value(self, name: str, value_type: Any) -> Any:
        value = self._previous.get((name, value_type))
        if value is None:
            try:
                value = msgspec.json.decode(self._read_blob(name), type=value_type, dec_hook=self._decode_array)
            except msgspec.ValidationError as error:
                raise UnknownSchemaError(error) from error
        self._decoded[name, value_type] = value
        return value

    def _consume_budget(self, size: int) -> None:
        self._remaining_bytes -= size
        if self._remaining_bytes < 0:
            raise CorruptDataError("a step unpacks to more than 1 GB")

    def _read_blob(self, name: str) -> bytes:
        data = zlib.decompressobj().decompress(self._fetch(name), MAX_BLOB_BYTES)
        self._consume_budget(len(data))
        if _hash_blob(data) != name:
            raise CorruptDataError("a part fails its checksum, or unpacks to more than 128 MB")
        return data

    def _decode_array(self, _: type, reference: Any) -> np.ndarray:
        ref = msgspec.convert(reference, ArrayReference)
        dtype, size = np.dtype(ref.dtype), math.prod(ref.shape)
        self._consume_budget(size * dtype.itemsize)
        data = np.frombuffer(self._read_blob(ref.array), np.uint8)
        mask, planes = np.split(data, [(size + 7) // 8 if ref.sparse else 0])
        values = planes.reshape(dtype.itemsize, -1).T.copy().view(dtype).ravel()
        if not np.isfinite(values).all():
            raise CorruptDataError("a figure is not finite")
        if ref.sparse:
            dense = np.full(size, np.nan, dtype)
            dense[np.unpackbits(mask, count=size).view(bool)] = values
            values = dense
        return values.reshape(ref.shape)
