"""Units, and their indices in one flat table of the whole model."""

import re
from collections.abc import Iterable
from enum import StrEnum
from functools import cached_property

import numpy as np
from msgspec import field

from explorer.core.base import Record
from explorer.errors import UserError


class Kind(StrEnum):
    NEURON = "N"
    HEAD = "H"
    MLP = "MLP"
    ATTN = "ATTN"
    RESID = "RESID"


KINDS = tuple(Kind)

Site = tuple[int, Kind]

_STAGES = {Kind.HEAD: 0, Kind.ATTN: 0, Kind.NEURON: 1, Kind.MLP: 1, Kind.RESID: 2}
_UNIT_PATTERN = re.compile(r"L(\d{1,9})\.(?:([NH])(\d{1,9})|(MLP|ATTN|RESID))")


class Unit(Record, frozen=True, order=True):
    layer: int = field(name="layer")
    kind: Kind = field(name="kind")
    index: int = field(name="index", default=0)

    @classmethod
    def from_string(cls, name: str) -> "Unit":
        match = _UNIT_PATTERN.fullmatch(name.strip().upper())
        if match is None:
            raise UserError(
                f"Unknown unit '{name}'. Write a neuron as L28.N759, a head as L19.H0, "
                "or L26.MLP, L26.ATTN or L19.RESID."
            )
        return cls(int(match[1]), Kind(match[2] or match[4]), int(match[3] or 0))

    @property
    def site(self) -> Site:
        return self.layer, self.kind

    @property
    def depth(self) -> tuple[int, int]:
        """A sort key that orders units as the model computes them."""
        return self.layer, _STAGES[self.kind]

    def __str__(self) -> str:
        numbered = self.kind in (Kind.NEURON, Kind.HEAD)
        return f"L{self.layer}.{self.kind}{self.index if numbered else ''}"


class Layout(Record, frozen=True, dict=True):
    """The number of units of each kind in each layer, in the order of `KINDS`.

    Append a new kind to the end of `Kind`, so that a stored layout has a count of 0 for it.
    """

    counts: tuple[tuple[int, ...], ...] = field(name="counts")

    @cached_property
    def _starts(self) -> np.ndarray:
        padded = [(*layer, *[0] * len(KINDS))[: len(KINDS)] for layer in self.counts]
        return np.concatenate([[0], np.cumsum(padded)])

    @property
    def layer_count(self) -> int:
        return len(self.counts)

    @property
    def size(self) -> int:
        return int(self._starts[-1])

    def count_units(self, layer: int, kind: Kind) -> int:
        span = self.get_slice(layer, kind)
        return span.stop - span.start

    def get_slice(self, layer: int, kind: Kind) -> slice:
        cell = layer * len(KINDS) + KINDS.index(kind)
        return slice(int(self._starts[cell]), int(self._starts[cell + 1]))

    def get_rows(self, kinds: Iterable[Kind], layer: int | None = None) -> np.ndarray:
        """Return the flat indices of the units of `kinds` in `layer`, or in all layers."""
        layers = range(self.layer_count) if layer is None else [layer]
        spans = [self.get_slice(index, kind) for kind in kinds for index in layers]
        return np.concatenate([np.arange(span.start, span.stop) for span in spans])

    def get_row(self, unit: Unit) -> int:
        return self.get_slice(*unit.site).start + unit.index

    def get_units(self, rows: np.ndarray) -> list[Unit]:
        cells = np.searchsorted(self._starts, rows, side="right") - 1
        pairs = zip(cells.tolist(), (rows - self._starts[cells]).tolist(), strict=True)
        return [Unit(cell // len(KINDS), KINDS[cell % len(KINDS)], index) for cell, index in pairs]

    def get_unit(self, row: int) -> Unit:
        return self.get_units(np.array([row]))[0]

    def check_layer(self, layer: int) -> None:
        if not 0 <= layer < self.layer_count:
            raise UserError(f"There is no layer {layer}: choose one from 0 to {self.layer_count - 1}.")

    def check_unit(self, unit: Unit) -> None:
        if not 0 <= unit.layer < self.layer_count:
            raise UserError(f"Unknown unit {unit}: the layers are 0 to {self.layer_count - 1}.")
        count = self.count_units(*unit.site)
        if not 0 <= unit.index < count:
            noun = f"{unit.kind.name.lower()}s"
            available = f"{noun} 0 to {count - 1}" if count else f"no {noun} of its own"
            raise UserError(f"Unknown unit {unit}: layer {unit.layer} has {available}.")


def select_top_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest `scores`, in descending order of score.

    Ties keep their order, and NaN sorts last.
    """
    indices = np.arange(len(scores))
    if count < len(scores):
        # Which of several equal scores a partition keeps would depend on the processor.
        negated = np.where(np.isnan(scores), np.inf, -scores)
        threshold = np.partition(negated, count)[count]
        indices = np.r_[indices[negated < threshold], indices[negated == threshold][:count]]
    return indices[np.lexsort((indices, -scores[indices]))][:count]
