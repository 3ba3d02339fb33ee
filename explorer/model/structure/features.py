"""The features of many hook points as one flat vector, in the model's layout order."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from explorer.core.runs import Intervention, SetValues
from explorer.core.targets import Node
from explorer.core.units import Kind, Site, Unit

if TYPE_CHECKING:  # a study's client holds features, and needs no torch for them
    from torch import Tensor

    from explorer.model.structure.discovery import ModelStructure


class FeatureLayout:
    def __init__(self, structure: "ModelStructure", kinds: tuple[Kind, ...]) -> None:
        self.layout = structure.layout
        candidates = ((layer, kind) for layer in range(self.layout.layer_count) for kind in kinds)
        self.sites = [site for site in candidates if site in structure.points]
        points = [structure.points[site] for site in self.sites]
        widths = np.repeat([point.width for point in points], [point.count for point in points])
        self.rows = np.sort(self.layout.get_rows(kinds))  # of each unit, in the layout
        self._bounds = np.concatenate([[0], np.cumsum(widths)])
        self._widths = {site: point.width for site, point in zip(self.sites, points, strict=True)}
        starts = np.cumsum([0, *(point.count * point.width for point in points)]).tolist()
        self._starts: dict[Site, int] = dict(zip(self.sites, starts, strict=False))
        self.size = int(self._bounds[-1])
        self._kinds = np.repeat([kind for _, kind in self.sites], [p.count for p in points])
        self._is_scalar = self._kinds == Kind.NEURON

    def flatten_sites(self, tensors: Mapping[Site, "Tensor"]) -> np.ndarray:
        return self.flatten_tensors(tensors[site] for site in self.sites)

    @staticmethod
    def flatten_tensors(tensors: Iterable["Tensor"]) -> np.ndarray:
        """Concatenate `tensors` into one array, rows × features."""
        return np.concatenate([tensor.detach().flatten(1).cpu().numpy() for tensor in tensors], axis=1)

    def sum_per_unit(self, values: np.ndarray) -> np.ndarray:
        """Sum each unit's features."""
        return np.add.reduceat(values, self._bounds[:-1], axis=-1)

    def compute_activations(self, values: np.ndarray) -> np.ndarray:
        magnitudes = np.sqrt(self.sum_per_unit(values * values))
        return np.where(self._is_scalar, values[..., self._bounds[:-1]], magnitudes)

    def get_indices(self, kind: Kind) -> np.ndarray:
        return np.flatnonzero(self._kinds == kind)

    def get_index(self, unit: Unit) -> int:
        return int(np.searchsorted(self.rows, self.layout.get_row(unit)))

    def get_columns(self, unit: Unit) -> slice:
        width = self._widths[unit.site]
        start = self._starts[unit.site] + unit.index * width
        return slice(start, start + width)

    def make_patch(self, unit: Unit, values: np.ndarray) -> Intervention:
        """Return an intervention that sets `unit`, at the decision, to its value in `values`."""
        unit_values = values[self.get_columns(unit)]
        return Intervention(Node(unit), SetValues(unit_values.astype(np.float32).tobytes()))
