"""Per-unit activations and attribution scores at one token before the decision."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from explorer.core.runs import ZERO, Contrast, Metric, Patch, Run, Scale, get_reference_run
from explorer.core.targets import Node, TokenSpan
from explorer.core.units import Site, Unit
from explorer.errors import UserError
from explorer.model.attribution.direct import compute_logit_shifts
from explorer.model.attribution.gradient_gates import InterventionGates, find_first_affected, run_gates
from explorer.model.execution.executor import Executor
from explorer.model.interventions.batch import Batch
from explorer.model.interventions.plans import Planner
from explorer.model.structure.features import FeatureLayout

# Each intervened unit costs a pass. Further ones get no estimate, and are only measured.
_MAX_ACTIVE_UNITS = 8


class _SingleTokenGates(InterventionGates):
    """One gate per unit, so that memory does not grow with the number of later tokens."""

    def __init__(self, planner: Planner, change: Scale | Patch, sites: Sequence[Site], position: int) -> None:
        super().__init__(planner, change, sites, by_token=False)
        self._position = position

    def distribute_change(self, batch: Batch, change: Tensor) -> Tensor:
        result, tokens = (torch.zeros_like(change), batch.get_token_slice(self._position, self._position + 1))
        result[:, tokens] = change[:, tokens]
        return result


def compute_token_statistics(
    executor: Executor,
    features: FeatureLayout,
    get_planner: Callable[[Run], Planner],
    run: Run,
    metric: Metric,
    token: int,
    contrast: Contrast | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return each unit's activation and estimated ablation and patch effects at `token`.

    For a unit with an intervention at exactly this token, the estimates come from a run without
    that intervention.
    """
    planner, span = get_planner(run), TokenSpan(token, token)
    position, targets = (
        _get_kept_position(planner, token),
        (intervention.target for intervention in run.interventions),
    )
    active = dict.fromkeys(target for target in targets if type(target) is Node and target.scope == span)

    def compute_gate_gradients(planner: Planner, change: Scale | Patch, sites: Sequence[Site]) -> np.ndarray:
        if position < find_first_affected(planner, change):
            return np.zeros(sum(features.layout.count_units(*site) for site in sites), np.float32)
        observer = _SingleTokenGates(planner, change, sites, position)
        return run_gates(executor, planner, metric, observer, min(position, planner.first_affected))[:, 0]

    def compute_scores(change: Scale | Patch) -> np.ndarray:
        scores = compute_gate_gradients(planner, change, features.sites)
        for index, node in enumerate(active):
            row = features.layout.get_row(node.unit)
            scores[row] = np.nan
            if index < _MAX_ACTIVE_UNITS:
                site_scores = compute_gate_gradients(
                    get_planner(get_reference_run(run, node)), change, [node.unit.site]
                )
                scores[row] = site_scores[node.unit.index]
        return scores

    activations = executor.get_activations(planner.plan.truncate_after(position))
    activation = features.compute_activations(features.flatten_sites(activations.unedited)[0])
    return activation, compute_scores(ZERO), compute_scores(Patch(contrast)) if contrast else None


def analyze_head(executor: Executor, planner: Planner, head: Unit, token: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the attention weights of `head` at `token`, and its direct logit shifts there."""
    position = _get_kept_position(planner, token)
    plan = planner.plan.truncate_after(position)
    activations, weights = executor.get_activations(plan), np.zeros(token + 1, np.float32)
    weights[planner.kept[: position + 1]] = activations.weights[head.layer][0, head.index].cpu().numpy()
    value = activations.unedited[head.site][0, 0, executor.structure.get_columns(head)]
    shifts = compute_logit_shifts(executor.output, executor.get_runner(plan), plan.edits, head, value)
    return weights, None if shifts is None else shifts.cpu().numpy()


def _get_kept_position(planner: Planner, token: int) -> int:
    if token not in planner.kept:
        raise UserError(f"Token {token} is removed, so no unit acts there. Restore it first.")
    return int(np.searchsorted(planner.kept, token))
