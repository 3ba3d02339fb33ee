"""The only interface to the model: it takes runs, and returns numpy and Python values.

Per-token arrays use the run's token indices, with 0 at removed tokens. They omit a span's tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explorer.core.runs import (
    Contrast,
    Intervention,
    Metric,
    Patch,
    Run,
    Scale,
    Steer,
    TokenIds,
    get_span,
    get_token_pair,
)
from explorer.core.targets import Node, Scope
from explorer.core.units import Kind, Unit
from explorer.model.attribution import estimates, gradient_gates, lens, token_statistics
from explorer.model.attribution.direct import compute_logit_shifts
from explorer.model.attribution.lens import LensRows
from explorer.model.attribution.paths import PathAttribution, compute_path_attribution
from explorer.model.execution.effects import EffectBatches, EffectMeasurer
from explorer.model.interventions.plans import Planner
from explorer.model.predictor import Predictor


class Backend(Predictor):
    """A `Predictor` that also scores and attributes a run's decision."""

    def compute_gap(self, run: Run, metric: Metric) -> float:
        return float(self._output.compute_gaps(self._get_outputs(run, metric), metric))

    def compute_margin(self, run: Run, metric: Metric) -> float:
        """Return the gap, with `*` as the most likely other token, at a span's weakest token.

        Its sign therefore matches greedy decoding.
        """
        return float(self._output.compute_margins(self._get_outputs(run, metric), metric))

    def find_least_certain_token(self, ids: TokenIds, metric: Metric) -> int:
        """Return the index in the span of its least probable token, or 0 for a pair of tokens.

        No intervention applies, so that toggles do not change which token an analysis describes.
        """
        if len(get_span(metric)) < 2:
            return 0
        outputs = self._get_outputs(Run(ids), metric)
        return int(self._output.compute_token_gaps(outputs, metric).argmin())

    def compute_lens(self, run: Run, metric: Metric) -> LensRows:
        """Return the logit lens. A span's is that of its least certain token against `*`."""
        plan = self._get_planner(run, metric).plan
        index = self.find_least_certain_token(run.ids, metric)
        plan = plan if plan.output_count == 1 else plan.truncate_after(plan.decision + index)
        activations = self._executor.get_activations(plan, pin=True)
        return lens.get_cached_lens(self._output, activations, get_token_pair(metric, index))

    def compute_attention(self, run: Run) -> tuple[np.ndarray, ...]:
        """Return each layer's attention weights at the decision, heads × tokens."""
        planner = self._get_planner(run)
        weights = self._executor.get_activations(planner.plan, pin=True).weights
        return self._scatter_by_layer(planner, {layer: x[0].cpu().numpy().copy() for layer, x in weights.items()})

    def measure_effects(self, run: Run, metric: Metric, variants: Sequence[Sequence[Intervention]]) -> EffectBatches:
        """Yield the change in the gap from adding each of `variants` to `run`.

        Each item is one batch's variant indices and effects. Batches come in the order that is
        fastest to compute.
        """
        get_planner = partial(self._get_planner, metric=metric)
        return EffectMeasurer(self._executor, get_planner, run, metric).measure_variants(variants)

    def compute_unit_statistics(
        self, run: Run, metric: Metric, scope: Scope, contrast: Contrast | None
    ) -> dict[str, Any]:
        """Return each unit's activation, direct attribution, loudness and estimated effects.

        A span's direct attribution and loudness are at its least certain token, against `*`.
        """
        get_planner = partial(self._get_planner, metric=metric)
        index = self.find_least_certain_token(run.ids, metric)
        return estimates.compute_unit_statistics(
            self._executor, self._features, get_planner, run, metric, scope, contrast, index
        )

    def compute_attribution_scores(self, run: Run, metric: Metric, change: Scale | Patch, scope: Scope) -> np.ndarray:
        """Return, for each unit, the first-order effect of adding `change` to `run`."""
        executor, planner = self._executor, self._get_planner(run, metric)
        if scope == "all":
            return gradient_gates.compute_unit_attribution(executor, planner, metric, self._features.sites, change)
        return estimates.compute_attribution_scores(executor, self._features, planner, metric, change)

    def compute_token_attribution(
        self, run: Run, metric: Metric, kinds: Sequence[Kind], change: Scale | Patch, steps: int = 1
    ) -> np.ndarray:
        """Return attribution scores, units × tokens, ordered as `get_features(kinds).rows`.

        If `steps` is above 1, a patch's gradients are averaged along the interpolation to the
        contrast's embeddings.
        """
        sites = self.get_features(kinds).sites
        return gradient_gates.compute_token_attribution(
            self._executor, self._get_planner(run, metric), metric, sites, change, steps
        )

    def compute_token_statistics(
        self, run: Run, metric: Metric, token: int, contrast: Contrast | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return each unit's activation and estimated ablation and patch effects at `token`."""
        return token_statistics.compute_token_statistics(
            self._executor, self._features, partial(self._get_planner, metric=metric), run, metric, token, contrast
        )

    def count_shared_tokens(self, ids: TokenIds, contrast: Contrast) -> int:
        """Return the number of leading tokens that a patch from `contrast` leaves unchanged."""
        return self._contrasts.count_shared_tokens(contrast, ids)

    def analyze_head(self, run: Run, head: Unit, token: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the attention weights of `head` at `token`, and its direct logit shifts there.

        The logit shifts are defined as in `describe_unit`.
        """
        return token_statistics.analyze_head(self._executor, self._get_planner(run), head, token)

    def estimate_knockout_effects(self, run: Run, metric: Metric) -> tuple[np.ndarray, ...]:
        """Return each attention edge's estimated knockout effect: heads × tokens per layer."""
        planner = self._get_planner(run, metric)
        return self._scatter_by_layer(planner, estimates.estimate_knockout_effects(self._executor, planner, metric))

    def compute_path_attribution(
        self,
        run: Run,
        metric: Metric,
        node: Node | None,
        change: Scale | Patch,
        kinds: Sequence[Kind] = (Kind.NEURON, Kind.HEAD, Kind.MLP, Kind.ATTN),
    ) -> PathAttribution:
        """Return the estimated effect of `change` on each path into and out of `node`.

        A `node` of None means the logits. Units are ordered as `get_features(kinds).rows`.
        """
        sites = self.get_features(kinds).sites
        return compute_path_attribution(self._executor, self._get_planner(run, metric), metric, node, change, sites)

    def compute_gradient_x_input(self, run: Run, metric: Metric) -> np.ndarray:
        return gradient_gates.compute_gradient_x_input(self._executor, self._get_planner(run, metric), metric)

    def compute_contrast_activation(self, contrast: Contrast) -> np.ndarray:
        return self._features.compute_activations(self._contrasts.get_decision_mean(contrast))

    def compute_steering_vector(self, unit: Unit, steer: Steer) -> np.ndarray:
        return self._get_planner(Run(())).compute_steering_vector(unit, steer)

    def compute_gaps(self, sequences: Sequence[TokenIds], metrics: Sequence[Metric]) -> list[float]:
        return self._score_prompts(self._output.compute_gaps, sequences, metrics)

    def compute_margins(self, sequences: Sequence[TokenIds], metrics: Sequence[Metric]) -> list[float]:
        return self._score_prompts(self._output.compute_margins, sequences, metrics)

    def analyze_prompts(
        self, sequences: Sequence[TokenIds], metrics: Sequence[Metric], kinds: Sequence[Kind]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each sequence's logit lens for its options, and a 2 × features array.

        The array's rows are every feature's value and its gradient. Spans are refused.
        """
        return estimates.analyze_prompts(self._executor, self.get_features(kinds), sequences, metrics)

    def describe_unit(self, run: Run, unit: Unit) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the activation of `unit` at each token, and its direct logit shifts.

        The unit's own interventions are removed first. The shifts are mean-centered, and are None
        if the model's residual path is not linear.
        """
        self._structure.layout.check_unit(unit)
        planner = self._get_planner(run.remove_target(Node(unit, "all")))
        plan, columns = planner.plan, self._structure.get_columns(unit)
        chunks = self._executor.compute_site_values(plan, [unit.site], 0)
        values = torch.cat([chunk[unit.site][:, columns].clone() for chunk in chunks])
        runner = self._executor.get_runner(plan)
        shifts = compute_logit_shifts(self._output, runner, plan.edits, unit, values[-1])
        activations = values[:, 0] if unit.kind is Kind.NEURON else values.norm(dim=1)
        return planner.scatter_tokens(activations.cpu().numpy()), None if shifts is None else shifts.cpu().numpy()

    def _get_planner(self, run: Run, metric: Metric | None = None) -> Planner:
        return self._planners(run, len(run.ids), get_span(metric)[:-1] if metric else ())

    def _get_outputs(self, run: Run, metric: Metric) -> Tensor:
        return self._executor.get_activations(self._get_planner(run, metric).plan).outputs

    def _score_prompts(
        self, score: Callable[[Tensor, Metric], Tensor], sequences: Sequence[TokenIds], metrics: Sequence[Metric]
    ) -> list[float]:
        states = self._contrasts.get_last_token_states(sequences)
        return [
            float(score(self._get_outputs(Run(ids), m) if get_span(m) else state.outputs, m))
            for ids, m, state in zip(sequences, metrics, states, strict=True)
        ]

    def _scatter_by_layer(self, planner: Planner, rows: dict[int, np.ndarray]) -> tuple[np.ndarray, ...]:
        empty = np.zeros((0, len(planner.plan.ids)), np.float32)
        return tuple(planner.scatter_tokens(rows.get(layer, empty)) for layer in range(len(self._structure.blocks)))
