"""First-order effects at the decision, for every unit from one backward pass."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from explorer.core.runs import (
    ZERO,
    Contrast,
    Metric,
    Patch,
    Run,
    Scale,
    TokenIds,
    get_reference_run,
    get_span,
    get_token_pair,
)
from explorer.core.targets import Node, Scope
from explorer.core.units import Unit
from explorer.errors import UserError
from explorer.model.attribution import gradient_gates, lens
from explorer.model.attribution.direct import compute_direct_logit_attribution
from explorer.model.execution.activation_cache import ActivationCache
from explorer.model.execution.executor import Executor
from explorer.model.execution.output import OutputHead, require_finite
from explorer.model.execution.runner import Runner
from explorer.model.interventions.edits import Plan, diff_edits, get_edits_before, get_sender_edits
from explorer.model.interventions.plans import Planner
from explorer.model.structure.features import FeatureLayout

_MAX_BATCH_ROWS = 16
_MAX_BATCH_TOKENS = 256
_ROUNDING_TOLERANCE = 1e-6
_MIN_WEIGHT = 1e-12
# Plans that diverge within this many tokens of the decision can share a batch.
_MAX_BATCHED_SUFFIX = 32


class Gradients:
    """Activations and gradients, each batch rows (including path rows) × features.

    The gradient is that of the gap with respect to the edited value.
    """

    def __init__(
        self, output: OutputHead, features: FeatureLayout, activations: ActivationCache, metrics: Sequence[Metric]
    ) -> None:
        self._features, self._main_rows = features, activations.main_rows
        unedited, edited = zip(*(activations.all_rows[site] for site in features.sites), strict=True)
        with torch.enable_grad():
            rows = {key: [index for index, s in enumerate(metrics) if s == key] for key in metrics}
            gaps = [output.compute_gaps(activations.outputs[indices], metric).sum() for metric, indices in rows.items()]
            gradients = torch.autograd.grad(gaps, edited, materialize_grads=True)
        self.unedited, self.edited, self.gradients = map(features.flatten_tensors, (unedited, edited, gradients))

    def estimate_effects(self, values: np.ndarray | float) -> np.ndarray:
        """Return the first-order effect of setting each unit to `values`, variants × units.

        Each variant's effect is summed over its main row and its path rows.
        """
        row_effects = self._features.sum_per_unit(self.gradients * (values - self.edited))
        return np.add.reduceat(row_effects, self._main_rows)


def compute_attribution_scores(
    executor: Executor, features: FeatureLayout, planner: Planner, metric: Metric, change: Scale | Patch
) -> np.ndarray:
    activations = executor.get_runner(planner.plan).run_with_grad([planner.plan.edits])
    gradients = Gradients(executor.output, features, activations, [metric])
    if isinstance(change, Patch):
        return gradients.estimate_effects(planner.get_decision_patch_values(change))[0]
    return gradients.estimate_effects(gradients.unedited * change.factor)[0]


def estimate_knockout_effects(executor: Executor, planner: Planner, metric: Metric) -> dict[int, np.ndarray]:
    """Return estimated knockout effects, heads × tokens, for each layer with heads.

    Knocking out a token redistributes its attention weight proportionally to the other tokens. The
    effect is that weight times the weighted mean gradient of the other tokens' weights minus the
    gradient of its own.
    """
    if not executor.structure.dataflow.attentions:
        return {}
    activations = executor.get_runner(planner.plan).run_with_grad([planner.plan.edits])
    with torch.enable_grad():
        gap = executor.output.compute_gaps(activations.outputs, metric).sum()
        gradients = torch.autograd.grad(gap, [*activations.weights.values()], materialize_grads=True)
    effects = {}
    for (layer, raw_weights), raw_gradient in zip(activations.weights.items(), gradients, strict=True):
        weights, weight_grad = (raw_weights.detach().cpu().double(), require_finite(raw_gradient).cpu().double())
        total = weights.sum(-1, keepdim=True)
        total[total < 1 - _ROUNDING_TOLERANCE] = 1  # an attention sink has the remaining weight
        others_sum = (weights * weight_grad).sum(-1, keepdim=True) - weights * weight_grad
        others_mean = others_sum / (total - weights).clamp(min=_MIN_WEIGHT)
        effects[layer] = (weights * (others_mean - weight_grad)).sum(0).float().numpy()
    return effects


def compute_unit_statistics(
    executor: Executor,
    features: FeatureLayout,
    get_planner: Callable[[Run], Planner],
    run: Run,
    metric: Metric,
    scope: Scope,
    contrast: Contrast | None,
    span_index: int,
) -> dict[str, Any]:
    """Return each unit's activation, direct attribution, loudness and estimated effects.

    For a unit with interventions, these come from a row without that unit's interventions.
    Direct attribution and loudness are those at the token `span_index` of a span.
    """
    planner, layout = get_planner(run), features.layout
    target = planner.get_decision_patch_values(Patch(contrast)) if contrast else 0.0
    baselines = {unit: get_planner(baseline) for unit, baseline in _get_baseline_runs(run)}
    unit_rows: list[slice | int] = [slice(None), *map(layout.get_row, baselines)]
    plans = [planner.plan, *(unit_planner.plan for unit_planner in baselines.values())]

    table = np.empty((5, layout.size), np.float32)
    constants: list[float | None] = []

    def fill_table(plans: list[Plan], metric: Metric) -> None:
        """Write the rows of `table` that `metric` defines. A span has no direct attribution."""
        for runner, indices in _batch_plans(executor, plans):
            rows = [plans[index].edits for index in indices]
            activations = runner.run_with_grad(rows)
            gradients = Gradients(executor.output, features, activations, [metric] * len(rows))
            values = gradients.unedited[activations.main_rows]
            columns = [
                features.compute_activations(values),
                gradients.estimate_effects(0.0),
                gradients.estimate_effects(target),
            ]
            if runner.output_count == 1:
                token_runner, pair = executor.get_runner(plans[0]), get_token_pair(metric)
                direct, loudness, *terms = compute_direct_logit_attribution(
                    executor.output, features, token_runner, rows, activations, pair
                )
                constants[:] = constants or [None if np.isnan(x) else x for x in terms]
                columns += map(features.sum_per_unit, (direct * values, loudness * values))
            for index, row in zip(indices, np.stack(columns, axis=1), strict=True):
                table[: len(row), unit_rows[index]] = row[:, unit_rows[index]]

    if planner.plan.output_count > 1:
        token_plans = [plan.truncate_after(plan.decision + span_index) for plan in plans]
        fill_table(token_plans, get_token_pair(metric, span_index))
    fill_table(plans, metric)
    activation, ablated, patched, direct, loudness = table
    if scope == "all":
        ablated[:] = gradient_gates.compute_unit_attribution(executor, planner, metric, features.sites, ZERO)
        for unit, baseline_run in baselines.items():
            site_scores = gradient_gates.compute_unit_attribution(executor, baseline_run, metric, [unit.site], ZERO)
            ablated[layout.get_row(unit)] = site_scores[unit.index]
    require_finite(torch.from_numpy(np.stack([activation, ablated, patched])))
    return {
        "activation": activation,
        "direct": direct,
        "loudness": loudness,
        "estimated": ablated,
        "patch_estimated": patched if contrast else None,
        "embedding_direct": constants[0],
        "bias_direct": constants[1],
    }


def analyze_prompts(
    executor: Executor, features: FeatureLayout, sequences: Sequence[TokenIds], metrics: Sequence[Metric]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if any(len(get_span(metric)) > 1 for metric in metrics):
        raise UserError("A survey of prompts scores one token each, but `metrics` has a span.")
    for runner, count in executor.batch_prompts(sequences):
        batch_metrics, metrics = metrics[:count], metrics[count:]
        activations = runner.run_with_grad([()] * count)
        gradients = Gradients(executor.output, features, activations, batch_metrics)
        for row, metric in enumerate(batch_metrics):
            lens_rows = lens.compute_lens(
                executor.output, [x[row] for x in activations.residuals], get_token_pair(metric)
            )
            yield lens_rows.logprobs, np.stack([gradients.unedited[row], gradients.gradients[row]])


def _get_baseline_runs(run: Run) -> Iterator[tuple[Unit, Run]]:
    targets = (intervention.target for intervention in run.interventions)
    units = (target.unit for target in targets if type(target) is Node and isinstance(target.scope, str))
    return ((unit, get_reference_run(run, Node(unit))) for unit in dict.fromkeys(units))


def _batch_plans(executor: Executor, plans: list[Plan]) -> Iterator[tuple[Runner, list[int]]]:
    """Yield each runner with the indices of the `plans` it runs, starting with index 0."""
    decision = plans[0].decision
    groups: dict[tuple[Plan, int], list[int]] = defaultdict(list)
    for index, plan in enumerate(plans):
        changed = diff_edits(plan.edits, plans[0].edits)
        first = min([decision, *(edit.start for edit in changed)])
        is_short = decision - first < _MAX_BATCHED_SUFFIX and not get_sender_edits(changed)
        first = first if is_short else decision
        prefix_plan = Plan(plan.ids, get_edits_before(plan.edits, first), plan.output_count)
        groups[prefix_plan, first].append(index)
    for (plan, first), indices in groups.items():
        runner = executor.get_runner(plan, first)
        size = max(1, min(_MAX_BATCH_ROWS, _MAX_BATCH_TOKENS // len(runner.tokens)))
        for start in range(0, len(indices), size):
            yield runner, indices[start : start + size]
