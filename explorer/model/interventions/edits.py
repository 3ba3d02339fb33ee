"""Edits: interventions as tensor arithmetic on the tokens that remain after removal."""

from collections.abc import Iterable

from explorer.core.base import Record
from explorer.core.runs import TokenIds
from explorer.core.units import Kind, Site, Unit

INPUT_SITE: Site = (-1, Kind.RESID)  # the first block's input
UNBOUNDED = 2**62  # the stop of an edit that also acts on tokens after the decision


class Receiver(Record, frozen=True):
    unit: Unit
    start: int
    stop: int

    def contains_receiver(self, other: "Receiver") -> bool:
        return self.unit == other.unit and self.start <= other.start and other.stop <= self.stop


class Edit(Record, frozen=True):
    """From token `start` up to `stop`, a unit's value becomes `value × factor + offset`."""

    unit: Unit
    start: int
    stop: int
    factor: float = 0.0
    offset: bytes = b""  # float32, for one token or for each; as bytes, it can be part of a key
    receiver: Receiver | None = None  # if set, this is a path's sender, visible only there
    blocked_tokens: range | None = None  # if set, it only knocks out attention to these
    is_additive: bool = False  # if so, it only adds its offset, after all other edits


Edits = tuple[Edit, ...]  # where two overlap on a unit and token, the later takes precedence


class Plan(Record, frozen=True, cache_hash=True):
    """The metric reads the outputs of the last `output_count` tokens, from the decision on."""

    ids: TokenIds
    edits: Edits = ()
    output_count: int = 1

    @property
    def decision(self) -> int:
        return len(self.ids) - self.output_count

    def truncate_after(self, position: int) -> "Plan":
        """Return the plan that ends at `position`, and has only that token's output."""
        return Plan(self.ids[: position + 1], get_edits_before(self.edits, position + 1))


def get_sender_edits(edits: Iterable[Edit]) -> Edits:
    return tuple(edit for edit in edits if edit.receiver)


def get_edits_before(edits: Edits, token: int) -> Edits:
    """Return the edits that affect positions before `token`.

    Path edits are included all together or not at all, since each has its own path row.
    """
    has_paths = any(edit.start < token for edit in get_sender_edits(edits))
    return tuple(edit for edit in edits if edit.start < token or (has_paths and edit.receiver))


def diff_edits(left: Edits, right: Edits) -> set[Edit]:
    """Return the edits in which `left` and `right` differ.

    Activations are identical before the first token of those edits, and below their lowest layer.
    """
    changed = set(left) ^ set(right)
    return changed.union(get_sender_edits(left + right)) if get_sender_edits(changed) else changed
