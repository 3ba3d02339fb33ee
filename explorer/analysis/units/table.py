"""The unit table: its columns, and the notes on its rows."""

from dataclasses import dataclass
from typing import Literal, final

import numpy as np

from explorer.analysis.contrast import ContrastStats
from explorer.analysis.units.estimates import UnitStats
from explorer.core.base import get_stored_fields
from explorer.core.targets import Scope

RECORDED_ROWS = 20  # of each layer, in each order, that a session file keeps
NOTABLE_EFFECT = 0.1  # the smallest push or effect that earns a note

Order = Literal["effect", "estimated", "direct", "activation", "loudness", "patched", "contrast"]
Side = Literal["both", "supporters", "opponents"]

Rows = np.ndarray | slice


@final
@dataclass(frozen=True, eq=False)
class Table:
    """Per-unit arrays in model layout order. NaN marks an unknown value."""

    units: UnitStats
    zeroed: np.ndarray
    patched: np.ndarray
    contrast: ContrastStats | None
    recorded: bool  # from a file, which holds only the leading units
    scope: Scope = "decision"  # of `zeroed`; patches stay at the decision

    def get_column(self, order: Order, rows: Rows) -> np.ndarray | None:
        """Return the values that `order` sorts by magnitude, measured where available."""
        units = self.units
        match order:
            case "effect":
                return _prefer_measured(self.zeroed[rows], units.estimated[rows])
            case "patched" if units.patch_estimated is not None:
                return _prefer_measured(self.patched[rows], units.patch_estimated[rows])
            case "contrast" if self.contrast is not None:
                return units.activation[rows] - self.contrast.activation[rows]
            case "patched" | "contrast":
                return None
        return get_stored_fields(units)[order][rows]

    def get_named_columns(self) -> dict[str, np.ndarray | None]:
        """Return the columns under the names used in JSON, CSV and the API."""
        return {
            "activation": self.units.activation,
            "direct": self.units.direct,
            "loudness": self.units.loudness,
            "estimated": self.units.estimated,
            "measured": self.zeroed,
            "contrast_activation": self.contrast.activation if self.contrast else None,
            "patch_estimated": self.units.patch_estimated,
            "patch_measured": self.patched,
        }

    def get_note(self, row: int) -> str:
        """Return the note for `row`, from measured effects only: comparisons with NaN fail."""
        effect, direct = abs(self.zeroed[row]), abs(self.units.direct[row])
        patched = abs(self.patched[row]) if self._has_informative_patches else np.nan
        if effect >= NOTABLE_EFFECT and patched < effect / 5:
            return "always on"
        if direct >= NOTABLE_EFFECT and effect < direct / 2:
            # Later units compensate for its direct effect. Only a patch shows it is irrelevant.
            return "bystander" if patched < NOTABLE_EFFECT else "made up for"
        return "indirect" if effect >= NOTABLE_EFFECT and direct < effect / 2 else ""

    @property
    def _has_informative_patches(self) -> bool:
        """Whether a small patch effect is evidence about a unit.

        It is not if the contrast prompts choose the same option, or if patches cover fewer tokens
        than zeroing.
        """
        return self.scope == "decision" and bool(self.contrast and self.contrast.takes_other_option)


def get_known_value(values: np.ndarray | None, row: int) -> float | None:
    return None if values is None or np.isnan(values[row]) else float(values[row])


def _prefer_measured(measured: np.ndarray, estimated: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(measured), estimated, measured)
