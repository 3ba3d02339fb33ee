"""First-order effects of all the paths into a node, and of all those out of it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from explorer.core.runs import Intervention, Metric, Patch, Scale
from explorer.core.targets import Node, Path
from explorer.core.units import Kind, Site, Unit
from explorer.errors import UserError
from explorer.model.attribution.gradient_gates import GradientGates, InterventionGates, find_first_affected
from explorer.model.execution.executor import Executor
from explorer.model.interventions.batch import Batch
from explorer.model.interventions.edits import Edit, Receiver
from explorer.model.interventions.path_rows import Depth, get_frozen_sites, get_frozen_sites_below
from explorer.model.interventions.plans import Planner
from explorer.model.structure.discovery import SUBLAYER_OF


class TokenScores(NamedTuple):
    """Scores, units × the tokens that a change can reach. All tokens could take gigabytes."""

    values: np.ndarray
    tokens: np.ndarray  # the run's token indices


class PathAttribution(NamedTuple):
    senders: TokenScores
    receivers: TokenScores
    output: float  # the path to the logits


class _IncomingPathGates(InterventionGates):
    """Gradient gates that change each unit only in the receiver's path rows."""

    def __init__(self, planner: Planner, change: Scale | Patch, sites: Sequence[Site], receiver: Receiver) -> None:
        super().__init__(planner, change, sites)
        self._receiver = receiver
        self._frozen_sites = get_frozen_sites_below(planner.structure, receiver.unit.depth)

    def on_activation(self, batch: Batch, site: Site, unedited: Tensor) -> Tensor:
        """Detach frozen units, which no gate affects, so that the backward pass skips them."""
        return super().on_activation(batch, site, unedited.detach() if site in self._frozen_sites else unedited)

    def distribute_change(self, batch: Batch, change: Tensor) -> Tensor:
        rows = [path_row.row for path_row in batch.path_rows if self._receiver.contains_receiver(path_row.receiver)]
        result = torch.zeros_like(change)
        result[rows] = change[rows]
        return result


class _OutgoingPathGates(GradientGates):
    """Gradient gates for the paths out of `sender`, which is changed in the second variant.

    At each later sublayer, the difference between the variants is gated in the first variant, and
    the sublayer is then frozen.
    """

    freezes_branches = True

    def __init__(self, sites: Sequence[Site], sender: Unit) -> None:
        super().__init__(sites)
        self._depth = sender.depth

    def on_activation(self, batch: Batch, site: Site, unedited: Tensor) -> Tensor:
        baseline, changed = unedited.chunk(2)
        change = (changed - baseline) * (Unit(*site).depth > self._depth)
        both = torch.cat([self.add_gated_change(batch, site, baseline, change), baseline.detach()])
        return batch.apply_edits(site, both)

    def freeze_branch(self, batch: Batch, depth: Depth, values: Tensor) -> Tensor:
        baseline, _ = batch.freeze_path_rows(depth, values).chunk(2)
        return torch.cat([baseline, baseline.detach()])


def compute_path_attribution(
    executor: Executor,
    planner: Planner,
    metric: Metric,
    node: Node | None,
    change: Scale | Patch,
    sites: Sequence[Site],
) -> PathAttribution:
    if any(kind is Kind.RESID for _, kind in sites):
        raise UserError("A path runs between heads, neurons or sublayers.")
    if node:
        Path(node, None).validate_target(executor.structure.layout, len(planner.run.ids))
    senders = _score_senders(executor, planner, metric, planner.resolve_receiver(node), change, sites)
    if node is None:
        return PathAttribution(senders, TokenScores(senders.values[:, :0], senders.tokens[:0]), 0.0)
    return PathAttribution(senders, *_score_receivers(executor, planner, metric, node, change, sites))


def _score_senders(
    executor: Executor,
    planner: Planner,
    metric: Metric,
    receiver: Receiver,
    change: Scale | Patch,
    sites: Sequence[Site],
) -> TokenScores:
    first = find_first_affected(planner, change)
    plan, observer = (planner.build_plan_from(first), _IncomingPathGates(planner, change, sites, receiver))
    runner = executor.get_runner(plan, first)
    empty_edit = Edit(receiver.unit, first, first, receiver=receiver)  # only adds a path row
    outputs = runner.run_batch(runner.create_batch(plan.edits, [(empty_edit,)]), observer)
    scores = observer.compute_scores(executor.output, outputs, metric)
    return TokenScores(*planner.locate_tokens(scores))


def _score_receivers(
    executor: Executor, planner: Planner, metric: Metric, sender: Node, change: Scale | Patch, sites: Sequence[Site]
) -> tuple[TokenScores, float]:
    structure, interventions = executor.structure, [Intervention(sender, change)]
    patch_start = min(planner.first_affected, planner.count_unaffected_tokens(interventions))
    plan, edits = (planner.build_plan_from(patch_start), planner.build_edits(interventions, patch_start))
    runner = executor.get_runner(plan, min((edit.start for edit in edits), default=None))
    frozen = get_frozen_sites(structure)
    observer = _OutgoingPathGates(frozen, sender.unit)
    outputs = runner.run_batch(runner.create_batch(plan.edits, [(), edits]), observer)
    counts = [structure.points[site].count for site in frozen]
    scores = np.split(observer.compute_scores(executor.output, outputs, metric, rows=1), np.cumsum(counts))
    by_site = dict(zip(frozen, scores, strict=False))
    for (layer, kind), units in list(by_site.items()):  # a sublayer is the sum of its units
        by_site[layer, SUBLAYER_OF.get(kind, kind)] = units.sum(0, keepdims=True)
    # A path to the logits reaches only the decision's, so a span's later outputs are unchanged.
    outputs = torch.cat([outputs[:, :1], outputs[:1, 1:].expand(2, -1, -1)], dim=1).detach()
    before, after = executor.output.compute_gaps(outputs, metric).tolist()
    receivers = np.concatenate([by_site[site] for site in sites])
    return TokenScores(*planner.locate_tokens(receivers)), after - before
