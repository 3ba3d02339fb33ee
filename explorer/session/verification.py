"""Compare a stored result with a recomputed one."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from explorer.core.base import get_stored_fields
from explorer.core.units import Layout

TOLERANCE = 1e-3


def iter_differences(name: str, stored: object, fresh: object, layout: Layout) -> Iterator[str]:
    # Format 1 kept no attention for a baseline, and older studies have no comparable emergence.
    if stored is None and name.endswith((".attention", ".emergence")):
        return
    if isinstance(stored, msgspec.Struct) and isinstance(fresh, type(stored)):
        fresh_fields = get_stored_fields(fresh)
        for field, value in get_stored_fields(stored).items():
            yield from iter_differences(f"{name}.{field}", value, fresh_fields[field], layout)
    elif isinstance(stored, tuple) and isinstance(fresh, tuple) and len(stored) == len(fresh):
        if stored and all(isinstance(entry, tuple) and list(map(type, entry)) == [str, float] for entry in stored):
            stored, fresh = _align_ranked_tokens(stored, fresh)
        for index, pair in enumerate(zip(stored, fresh, strict=True)):
            yield from iter_differences(f"{name}[{index}]", *pair, layout)
    elif (
        isinstance(stored, float | np.ndarray)
        and isinstance(fresh, float | np.ndarray)
        and np.shape(stored) == np.shape(fresh)
    ):
        old, new = np.atleast_1d(stored), np.atleast_1d(fresh)
        mismatches = np.argwhere(~np.isnan(old) & ~np.isclose(old, new, TOLERANCE, TOLERANCE))
        if len(mismatches):
            position = tuple(mismatches[0].tolist())
            location = (
                ""
                if isinstance(stored, float)
                else f" of {layout.get_unit(position[0])}"
                if old.shape == (layout.size,)
                else str(list(position))
            )
            more = f" (and {len(mismatches) - 1:,} more)" if len(mismatches) > 1 else ""
            yield f"{name}{location} was {old[position]:.4f} and is now {new[position]:.4f}{more}"
    elif isinstance(stored, np.ndarray) or isinstance(fresh, np.ndarray) or stored != fresh:
        yield f"{name} was {stored!r:.80} and is now {fresh!r:.80}"


def _align_ranked_tokens(stored: tuple[Any, ...], fresh: tuple[Any, ...]) -> tuple[Any, Any]:
    """Align ranked (token, value) lists, in which ties may swap or cross the cutoff."""
    fresh_values = dict(reversed(fresh))
    return tuple(value for _, value in stored), tuple(
        same_rank if piece == other else fresh_values.get(piece, fresh[-1][1])
        for (piece, _), (other, same_rank) in zip(stored, fresh, strict=True)
    )
