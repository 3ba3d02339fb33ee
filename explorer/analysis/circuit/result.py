"""A measured circuit as sentences, and as a `Result` that plots its graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from explorer.analysis.circuit.queries import Circuit
from explorer.analysis.subject import Subject
from explorer.core.circuit import CIRCUIT_THRESHOLD, format_share
from explorer.core.runs import is_flip
from explorer.core.targets import Path
from explorer.figures.result import Result
from explorer.formatting import format_count, format_signed

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class CircuitResult(Result):
    circuit: Circuit = field(kw_only=True)
    pieces: Sequence[str] = field(kw_only=True)

    @classmethod
    def from_circuit(cls, subject: Subject, circuit: Circuit) -> "CircuitResult":
        chosen, pieces = circuit.score, subject.pieces
        title = (
            f"{format_count(chosen.size, 'head')} lose {format_share(chosen.lost)} and keep "
            f"{format_share(chosen.kept)}: "
            f"{format_verdict(subject, circuit)}"
        )
        values = np.array([(point.kept, point.lost) for point in circuit.curve])
        axes: dict[str, Sequence[Any]] = {"size": [point.size for point in circuit.curve], "share": ["kept", "lost"]}
        quantity = "share of the difference"
        return cls(title, quantity, values, axes, "lines", circuit=circuit, pieces=pieces)

    @property
    def nodes(self) -> list[str]:
        return list(map(str, self.circuit.nodes))

    @property
    def kept(self) -> float:
        return self.circuit.score.kept

    @property
    def lost(self) -> float:
        return self.circuit.score.lost

    @property
    def verdict(self) -> str:
        return self.circuit.score.verdict

    @property
    def paths(self) -> Result:
        paths = self.circuit.paths or ()
        effects, names = np.array([x for _, x in paths]), [str(path) for path, _ in paths]
        return Result("Paths patched", "change of the gap", effects, {"path": names}, "bars")

    def plot(self, axes: "Axes | None" = None) -> "Figure":
        """Draw the graph on `axes`, or the graph and the curve on a new figure."""
        from explorer.figures.circuit import draw_circuit

        return draw_circuit(self, self.circuit.nodes, get_path_shares(self.circuit), self.pieces, axes)


def get_path_shares(circuit: Circuit | None) -> dict[Path, float]:
    """Return the share of the difference lost by patching each path, strongest first."""
    return {path: -x / circuit.difference for path, x in circuit.paths or ()} if circuit else {}


def get_gap_pair(subject: Subject, circuit: Circuit) -> tuple[float, float] | None:
    """Return the run's gap and the mean contrast gap, or None until the latter is known.

    All shares are fractions of their difference.
    """
    if (contrast := subject.contrast_stats) is None:
        return None
    contrast_gap = fmean(gap for gap in contrast.gaps if gap is not None)
    return contrast_gap + circuit.difference, contrast_gap


def is_same_choice(subject: Subject, circuit: Circuit) -> bool:
    """Return whether the contrast takes the same option as the circuit's run.

    Unlike `takes_other_option`, this compares with a run that may have interventions.
    """
    gaps, contrast = get_gap_pair(subject, circuit), subject.contrast_stats
    if contrast and None in subject.scored:  # the gap's sign is not the decision
        return not contrast.takes_other_option
    return gaps is not None and not is_flip(*gaps)


def format_verdict(subject: Subject, circuit: Circuit) -> str:
    is_same = is_same_choice(subject, circuit)
    return circuit.score.verdict + ", for a contrast that chooses alike" * is_same


def describe_circuit(subject: Subject, circuit: Circuit) -> str:
    gaps = get_gap_pair(subject, circuit)
    between = f" (a gap of {format_signed(gaps[0])} against {format_signed(gaps[1])})" if gaps else ""
    point, largest, empty = circuit.score, circuit.curve[-1], circuit.curve[0]
    text = (
        f"{format_verdict(subject, circuit).capitalize()}. "
        f"Patching {format_count(point.size, 'head')} at single tokens loses "
        f"{format_share(point.lost)} of the difference from the contrast{between}, and patching "
        "all "
        f"the others keeps {format_share(point.kept)}."
    )
    if point.kept < CIRCUIT_THRESHOLD and largest.size > point.size:
        text += f" The leading {largest.size} heads at tokens keep {format_share(largest.kept)}."
    if empty.kept > 1 - CIRCUIT_THRESHOLD:
        text += f" With every head patched, {format_share(empty.kept)} is still kept."
    return text
