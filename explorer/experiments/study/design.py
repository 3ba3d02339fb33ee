"""The held-out test: the selection and test split, and the controls.

A unit's signed contrast is the first-order estimate of how far patching it, in each group, to the
other group's mean moves the two groups toward each other. The consensus is the units with the
largest signed contrast. The procedure is repeated with shuffled labels to obtain a null
distribution.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from explorer.core.runs import Intervention, Interventions
from explorer.core.targets import Node
from explorer.core.units import Kind, Unit, select_top_indices
from explorer.model.structure.features import FeatureLayout

TOP_K = {Kind.NEURON: 15, Kind.HEAD: 5}
SHUFFLE_COUNT = 39  # with the real labels 40, so that beating all but one is exactly the 5% level
RANDOM_SET_COUNT = 19
MIN_GROUP_SIZE = 4

_NEIGHBOUR_COUNT = 20  # units of similar activation from which a random control is drawn
_EXCLUDED_LABEL = -1

FeatureLoader = Callable[[int], np.ndarray]  # a prompt's values and gradients


@dataclass(frozen=True)
class UnitSelection:
    """Units chosen under one labelling of the prompts into groups 0 and 1."""

    labels: np.ndarray
    signs: np.ndarray  # by which each prompt's gap and effects are multiplied
    orientation: int  # +1 if group 0 has the larger gap on the choosing half
    units: tuple[Unit, ...]
    patches: tuple[Interventions, Interventions]  # for a prompt of group 0, of group 1

    def compute_gap_changes(self, effects: dict[int, float]) -> tuple[float, ...]:
        return compute_group_means(
            self.labels, {index: self.signs[index] * effect for index, effect in effects.items()}
        )

    def compute_convergence(self, effects: dict[int, float]) -> float:
        first, second = self.compute_gap_changes(effects)
        return self.orientation * (second - first)


@dataclass(frozen=True)
class StudyDesign:
    held_out: np.ndarray
    real: UnitSelection
    contrast: np.ndarray  # every unit's signed contrast
    shuffled: list[UnitSelection]
    random: list[UnitSelection]

    def build_batch(self, prompt_index: int) -> list[Interventions]:
        """Return the intervention sets for a held-out prompt, or [] for any other prompt.

        The order is: consensus patched, consensus zeroed, random controls, label shuffles.
        """
        if not self.held_out[prompt_index]:
            return []
        real, *rest = (
            selection.patches[selection.labels[prompt_index]] for selection in [self.real, *self.random, *self.shuffled]
        )
        return [real, tuple(Intervention(Node(unit)) for unit in self.real.units), *rest]


def compute_group_means(labels: np.ndarray, values: dict[int, float]) -> tuple[float, ...]:
    return tuple(
        float(np.mean([value for index, value in values.items() if labels[index] == group])) for group in (0, 1)
    )


def select_top_units(features: FeatureLayout, scores: np.ndarray) -> np.ndarray:
    """Return indices into `features.rows` of the `TOP_K` best scores of each kind."""
    pools = ((features.get_indices(kind), count) for kind, count in TOP_K.items())
    return np.concatenate([pool[select_top_indices(scores[pool], count)] for pool, count in pools])


class UnitSelector:
    def __init__(
        self, features: FeatureLayout, gaps: np.ndarray, load: FeatureLoader, signs: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self._features, self._gaps, self._load, self._signs = features, gaps, load, signs

    def select_units(self, labels: np.ndarray, prompt_mask: np.ndarray) -> tuple[UnitSelection, np.ndarray, np.ndarray]:
        """Return the selection, every unit's signed contrast, and both groups' mean values."""
        members = [np.flatnonzero(prompt_mask & (labels == group)) for group in (0, 1)]
        signs = self._signs(labels)
        values_a, gradients_a, products_a = self._compute_means(members[0], signs)
        values_b, gradients_b, products_b = self._compute_means(members[1], signs)
        gaps = signs * self._gaps
        orientation = 1 if gaps[members[0]].mean() >= gaps[members[1]].mean() else -1
        move_a, move_b = gradients_a * values_b - products_a, gradients_b * values_a - products_b
        contrast = orientation * self._features.sum_per_unit(move_b - move_a) / 2
        units = self._get_units(select_top_units(self._features, contrast))
        means = np.stack([values_a, values_b])
        selection = UnitSelection(labels, signs, orientation, units, self._build_patches(units, means))
        return selection, contrast, means

    def build_design(self, labels: np.ndarray, seed: int) -> StudyDesign | None:
        """Return the design, or None if either group is too small to split in half."""
        members = [np.flatnonzero(labels == group) for group in (0, 1)]
        if min(map(len, members)) < MIN_GROUP_SIZE:
            return None
        rng = np.random.default_rng(seed)
        held_out = np.zeros(len(labels), bool)
        for group in members:
            held_out[rng.permutation(group)[: len(group) // 2]] = True
        is_selection = (labels != _EXCLUDED_LABEL) & ~held_out
        real, contrast, means = self.select_units(labels, is_selection)
        shuffled = []
        for _ in range(SHUFFLE_COUNT):
            permuted = labels.copy()
            for half in (is_selection, held_out):
                permuted[half] = rng.permutation(labels[half])
            shuffled.append(self.select_units(permuted, is_selection)[0])
        magnitudes = np.abs(self._features.compute_activations(means)).mean(axis=0)
        controls = []
        for _ in range(RANDOM_SET_COUNT):
            units = self._sample_matched_units(real.units, magnitudes, rng)
            controls.append(replace(real, units=units, patches=self._build_patches(units, means)))
        return StudyDesign(held_out, real, contrast, shuffled, controls)

    def _compute_means(self, indices: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """Return the mean values, gradients and products, loading one prompt at a time."""
        total = np.zeros((3, self._features.size), np.float32)
        for index in indices:
            features = self._load(index)
            features[1] *= signs[index]
            total[:2] += features
            total[2] += features[0] * features[1]
        return total / len(indices)

    def _get_units(self, indices: Iterable[int]) -> tuple[Unit, ...]:
        return tuple(self._features.layout.get_units(self._features.rows[list(indices)]))

    def _build_patches(self, units: tuple[Unit, ...], means: np.ndarray) -> tuple[Interventions, Interventions]:
        to_a, to_b = (tuple(self._features.make_patch(unit, mean) for unit in units) for mean in means)
        return to_b, to_a

    def _sample_matched_units(
        self, units: tuple[Unit, ...], magnitudes: np.ndarray, rng: np.random.Generator
    ) -> tuple[Unit, ...]:
        """For each unit, sample another of its layer and kind with a similar activation size."""
        indices = [self._features.get_index(unit) for unit in units]
        for unit, index in zip(units, indices[:], strict=True):
            first, count = index - unit.index, self._features.layout.count_units(*unit.site)
            peers = np.setdiff1d(np.arange(first, first + count), indices)
            nearest = np.argsort(np.abs(magnitudes[peers] - magnitudes[index]), kind="stable")
            if len(peers):
                indices.append(peers[rng.choice(nearest[: min(_NEIGHBOUR_COUNT, count // 3 + 1)])])
        return self._get_units(indices[len(units) :])
