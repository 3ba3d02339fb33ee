"""Criteria under which a set of heads is a circuit."""

from msgspec import field

from explorer.core.base import Record

# The share that a circuit must lose to be necessary, and keep to be sufficient.
CIRCUIT_THRESHOLD = 0.8
MIN_DRAWN_SHARE = 0.03  # graphs omit a path that loses a smaller share


def format_share(share: float) -> str:
    """Format `share` as a percentage, never rounding it up to `CIRCUIT_THRESHOLD`."""
    clamped = share if share >= CIRCUIT_THRESHOLD else min(share, CIRCUIT_THRESHOLD - 0.01)
    return f"{round(100 * clamped)}%".replace("-", "−")


class CircuitScore(Record, frozen=True):
    """The scores of a set of heads, as fractions of (gap − contrast gap)."""

    size: int = field(name="size")
    kept: float = field(name="kept")  # with every other head patched
    lost: float = field(name="lost")  # with the set patched

    @property
    def is_circuit(self) -> bool:
        return min(self.kept, self.lost) >= CIRCUIT_THRESHOLD

    @property
    def verdict(self) -> str:
        if self.lost >= CIRCUIT_THRESHOLD:
            return "necessary and sufficient" if self.is_circuit else "necessary, not sufficient"
        return "sufficient, not necessary" if self.kept >= CIRCUIT_THRESHOLD else "neither necessary nor sufficient"
