"""Frequency, magnitude and sign of each unit's effect across the prompts."""

import numpy as np

from explorer.core.study import GroupEffect, UnitRow
from explorer.core.units import Kind, Unit, select_top_indices
from explorer.experiments.study.design import TOP_K, FeatureLoader, select_top_units
from explorer.model.structure.features import FeatureLayout

_EXTRA_HEAD_COUNT = 10
_RESAMPLE_COUNT = 2000
_TIE_BREAKER = 1e-10  # far less than one prompt's share


def compute_unit_rows(
    features: FeatureLayout,
    groups: list[np.ndarray],
    gaps: np.ndarray,
    load: FeatureLoader,
    consensus: tuple[Unit, ...],
    contrast: np.ndarray | None,
    seed: int,
    favoured: tuple[Unit, ...],
) -> tuple[tuple[UnitRow, ...], np.ndarray]:
    """Return the units to list, and their estimated zero-ablation effects on each prompt.

    Ties in recurrence are broken in favour of the units in `favoured`.
    """
    decided = np.concatenate(groups)
    in_top = np.zeros((len(groups), len(features.rows)))
    for group, members in enumerate(groups):
        for prompt in members:
            effects = _estimate_effects(features, load(prompt))
            in_top[group, select_top_units(features, np.abs(effects))] += 1 / len(members)

    listed = [features.get_index(unit) for unit in consensus]
    if contrast is not None:
        heads = features.get_indices(Kind.HEAD)
        listed += heads[select_top_indices(contrast[heads], TOP_K[Kind.HEAD] + _EXTRA_HEAD_COUNT)].tolist()
    recurrence = in_top.max(axis=0)
    # Those listed anyway must not take their places.
    for index in map(features.get_index, favoured):
        recurrence[index] += _TIE_BREAKER * (1 if index in listed else 2)
    listed = list(dict.fromkeys(listed + select_top_units(features, recurrence).tolist()))

    effects, activations = np.full((2, len(listed), len(gaps)), np.nan, np.float32)
    for prompt in decided:
        loaded = load(prompt)
        effects[:, prompt] = _estimate_effects(features, loaded)[listed]
        activations[:, prompt] = features.compute_activations(loaded[0])[listed]
    rng = np.random.default_rng(seed)
    rows = tuple(
        UnitRow(
            unit=unit,
            consensus=unit in consensus,
            contrast=None if contrast is None else float(contrast[index]),
            correlation=_compute_correlation(activations[row, decided], gaps[decided]),
            groups=tuple(
                _summarize_effects(effects[row, members], in_top[group, index], rng)
                for group, members in enumerate(groups)
            ),
        )
        for row, (index, unit) in enumerate(zip(listed, features.layout.get_units(features.rows[listed]), strict=True))
    )
    return rows, effects


def _estimate_effects(features: FeatureLayout, values_and_gradients: np.ndarray) -> np.ndarray:
    return -features.sum_per_unit(values_and_gradients[0] * values_and_gradients[1])


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float | None:
    has_variance = len(first) > 2 and np.ptp(first) > 0 and np.ptp(second) > 0
    return float(np.corrcoef(first, second)[0, 1]) if has_variance else None


def _summarize_effects(effects: np.ndarray, in_top: float, rng: np.random.Generator) -> GroupEffect:
    mean = float(effects.mean())
    resampled = [rng.choice(effects, (100, len(effects))).mean(1) for _ in range(_RESAMPLE_COUNT // 100)]
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    same_sign = float(np.mean(np.sign(effects) == np.sign(mean)))
    return GroupEffect(round(float(in_top), 9), mean, low, high, same_sign)
