"""First-order effects at every token, from gradient gates.

Each unit's change is multiplied by a *gate* whose value is zero, and added to the unit's value. The
gradient of the gap with respect to the gate is then the estimate, and no activation-sized tensor
outlives its block.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from explorer.core.runs import Intervention, Metric, Patch, Scale
from explorer.core.targets import Node
from explorer.core.units import Kind, Site, Unit
from explorer.model.execution.executor import Executor
from explorer.model.execution.output import OutputHead, require_finite
from explorer.model.interventions.batch import Batch
from explorer.model.interventions.edits import INPUT_SITE
from explorer.model.interventions.hooks import ActivationObserver
from explorer.model.interventions.plans import Planner
from explorer.model.structure.module_adapters import transform_output


class GradientGates(ActivationObserver):
    differentiable = True

    def __init__(self, sites: Sequence[Site], by_token: bool = True) -> None:
        super().__init__(set(sites))
        self._ordered_sites, self._by_token = sites, by_token
        self._gates: dict[Site, Tensor] = {}

    def get_gates(self, batch: Batch) -> dict[int, list[Tensor]]:
        by_layer = defaultdict(list)
        for site in self._ordered_sites:
            by_layer[site[0]].append(self._get_gate(batch, site))
        return by_layer

    def add_gated_change(self, batch: Batch, site: Site, values: Tensor, change: Tensor) -> Tensor:
        gate = self._get_gate(batch, site).to(values.device)
        return values + (change.detach().unflatten(2, (gate.shape[1], -1)) * gate).flatten(2)

    def _get_gate(self, batch: Batch, site: Site) -> Tensor:
        if site not in self._gates:
            zero = torch.zeros((), device=batch.structure.device)
            tokens = len(batch.tokens) if self._by_token else 1
            shape = tokens, batch.structure.points[site].count, 1
            self._gates[site] = zero.expand(shape).requires_grad_()
        return self._gates[site]

    def compute_scores(
        self, output: OutputHead, outputs: Tensor, metric: Metric, rows: int | None = None
    ) -> np.ndarray:
        """Return attribution scores, units × tokens, for the mean gap of the first `rows` rows."""
        gates = [self._gates[site] for site in self._ordered_sites]
        with torch.enable_grad():
            gap = output.compute_gaps(outputs[:rows], metric).mean()
            gradients = torch.autograd.grad(gap, gates, materialize_grads=True)
        return require_finite(torch.cat([gradient[..., 0].t().cpu() for gradient in gradients])).numpy()


class InterventionGates(GradientGates):
    """Gradient gates for one change, applied to every unit.

    If `steps` is above 1, each step is a variant whose embeddings are interpolated further towards
    the contrast's.
    """

    def __init__(
        self, planner: Planner, change: Scale | Patch, sites: Sequence[Site], by_token: bool = True, steps: int = 1
    ) -> None:
        super().__init__(sites, by_token)
        self.sites = {*sites, *[INPUT_SITE] * (steps > 1)}
        self._planner, self._change, self._steps = planner, change, steps

    def on_activation(self, batch: Batch, site: Site, unedited: Tensor) -> Tensor:
        step_rows = batch.size // self._steps
        if site == INPUT_SITE:
            fractions = torch.arange(self._steps).repeat_interleave(step_rows) / self._steps
            target = self._get_target_values(batch, site, unedited, unedited)
            return unedited.lerp(target, fractions.to(unedited)[:, None, None])
        edited = batch.apply_edits(site, unedited)
        current = edited[:step_rows].detach()
        target = self._get_target_values(batch, site, unedited[:step_rows].detach(), current)
        change = self.distribute_change(batch, target - current)
        return self.add_gated_change(batch, site, edited, change)

    def distribute_change(self, batch: Batch, change: Tensor) -> Tensor:
        return change.repeat(self._steps, 1, 1) if self._steps > 1 else change

    def _get_target_values(self, batch: Batch, site: Site, unedited: Tensor, edited: Tensor) -> Tensor:
        """Return the values under the change. A patch leaves a span's tokens as in `edited`."""
        if isinstance(self._change, Scale):
            return unedited * self._change.factor
        values = self._planner.get_patch_values(self._change, site, batch.tokens.start, batch.tokens.stop)
        patched = torch.from_numpy(values).to(edited.device).expand(len(edited), -1, -1)
        forced = edited[:, len(values) :]
        return torch.cat([patched, forced], dim=1) if forced.numel() else patched


def compute_unit_attribution(
    executor: Executor, planner: Planner, metric: Metric, sites: Sequence[Site], change: Scale | Patch
) -> np.ndarray:
    """Return each unit's attribution score for `change` applied at all tokens."""
    observer = InterventionGates(planner, change, sites, by_token=False)
    first = find_first_affected(planner, change)
    return run_gates(executor, planner, metric, observer, first)[:, 0]


def compute_token_attribution(
    executor: Executor, planner: Planner, metric: Metric, sites: Sequence[Site], change: Scale | Patch, steps: int
) -> np.ndarray:
    steps = steps if isinstance(change, Patch) else 1  # only a contrast has target embeddings
    observer = InterventionGates(planner, change, sites, steps=steps)
    first = find_first_affected(planner, change)
    return planner.scatter_tokens(run_gates(executor, planner, metric, observer, first, steps))


def find_first_affected(planner: Planner, change: Scale | Patch) -> int:
    """Return a token position before which `change` has no effect on any unit."""
    intervention = Intervention(Node(Unit(0, Kind.RESID), "all"), change)
    return min(planner.first_affected, planner.count_unaffected_tokens([intervention]))


def compute_gradient_x_input(executor: Executor, planner: Planner, metric: Metric) -> np.ndarray:
    structure, plan = executor.structure, planner.build_plan_from(0)
    factors = torch.ones(len(plan.ids), 1, device=structure.device, requires_grad=True)
    runner = executor.create_full_runner(plan, planner.plan)
    scaled = {structure.embedding: partial(transform_output, lambda embedded: embedded * factors)}
    with torch.enable_grad():
        outputs = runner.run_batch(runner.create_batch(plan.edits), GradientGates(()), scaled)
        (gradient,) = torch.autograd.grad(executor.output.compute_gaps(outputs, metric), factors)
    return planner.scatter_tokens(require_finite(gradient)[:, 0].cpu().numpy())


def run_gates(
    executor: Executor, planner: Planner, metric: Metric, observer: GradientGates, first: int, rows: int = 1
) -> np.ndarray:
    plan = planner.build_plan_from(first)
    runner = executor.get_runner(plan, first, planner.plan if rows == 1 else None)
    outputs = runner.run_batch(runner.create_batch(plan.edits, [()] * rows), observer)
    return observer.compute_scores(executor.output, outputs, metric)
