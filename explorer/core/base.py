"""Base classes of all records."""

from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec


class _Frozen(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Decoding rejects unknown fields, which could change the meaning of known ones."""

    def replace_fields(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    if TYPE_CHECKING:  # so that `record and value` is the value or None

        def __bool__(self) -> Literal[True]: ...


class Record(_Frozen, frozen=True):
    """Compared and hashed by value."""


class ArrayRecord(_Frozen, frozen=True, eq=False):
    """A record that contains arrays, and is therefore compared by identity."""


def get_stored_fields(record: msgspec.Struct, *stored_names: str) -> dict[str, Any]:
    """Return field values by stored name, not attribute name: `stored_names`, or else all."""
    values = dict(zip(record.__struct_encode_fields__, msgspec.structs.astuple(record), strict=True))
    return {name: values[name] for name in stored_names} if stored_names else values
